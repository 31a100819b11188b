"""Which of a table's columns are prose or images, and their items."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkit.data.fields import Columns
from trainkit.data.media import ngrams
from trainkit.data.media.items import IMAGE, TEXT, Items
from trainkit.data.tables.cells import Cells
from trainkit.data.tables.columns import Reader
from trainkit.errors import Mistake, listing
from trainkit.files import shown

SUFFIXES = ["", ".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG", ".webp", ".bmp", ".tif", ".tiff", ".gif"]
IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|png|webp|bmp|tiff?|gif|p[bgp]m|jfif)$")
PROBED, MOST_FOLDERS = 12, 40
# In standard errors, that a column has to tell of the target: if it is prose, and if it looks like names or codes.
FOR_PROSE, FOR_NAMES = 2.5, 5.0
FEWEST_JUDGED, MOST_JUDGED, MOST_CLASSES = 300, 3000, 100  # rows; with fewer, the test could miss too much


def read(
    reader: Reader, name: str, kind: str, known_root: str | None = None, own: bool = False
) -> tuple[Items, str | None]:
    """A column's items; and for images, the folder that they are in. `own` says that it is the run's own table."""
    cells = reader.cells[name].text().to_pylist()
    if kind == TEXT:
        return Items(TEXT, cells), None
    root, files = _root(reader, name, known_root, own), dict[str, Path | None]()
    for row, cell in enumerate(cells):
        if cell and cell not in files:
            files[cell] = _file(root, cell)
            if not files[cell]:
                raise Mistake(
                    f"{reader.sheet.where(row)}: there is no image '{cell[:80]}' in {shown(root)} (column '{name}'). "
                    "Correct it, empty that cell, or name the images' folder with data.image_root."
                )
    return Items(IMAGE, [files.get(cell) for cell in cells]), str(root)


def has_images(reader: Reader, name: str, is_id: bool) -> bool:
    """Whether it names files that are there. Only an id may leave their suffix out."""
    sample = _probed(reader.cells[name])
    named = 2 * sum(bool(IMAGE_NAME.search(cell)) for cell in sample) > len(sample)
    if not (named or is_id) or not sample:
        return False
    found = max(_hits(folder, sample) for folder in _folders(reader, None))
    return found > 0 if named else found > 0.7 * len(sample)


def _probed(cells: Cells) -> list[str]:
    sample = list(dict.fromkeys(cells.sample.to_pylist()))
    return sample[:: len(sample) // PROBED + 1]


def _folders(reader: Reader, known_root: str | None) -> list[Path]:
    """data.image_root, if it was given for this very file. Else the table's folder, those in it, and the run's own."""
    if reader.reading.image_root:
        return [Path(reader.reading.image_root)]
    home, inside = reader.sheet.folder, []
    with suppress(OSError), os.scandir(home) as entries:
        visible = (Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith("."))
        inside = sorted(itertools.islice(visible, MOST_FOLDERS))
    return list(dict.fromkeys(folder.resolve() for folder in [home, *inside, *map(Path, filter(None, [known_root]))]))


def _root(reader: Reader, name: str, known_root: str | None, own: bool) -> Path:
    sample, folders = _probed(reader.cells[name]), _folders(reader, known_root)
    hits = [_hits(folder, sample) for folder in folders]
    best = [folder for folder, count in zip(folders, hits) if count == max(hits)]
    if own and known_root and Path(known_root) in best:
        return Path(known_root)
    if best[0] == folders[0]:
        return best[0]
    word = re.match(r"[a-z]*", reader.sheet.name.lower())
    alike = [
        folder for folder in best if word and word[0] and folder.name.lower().startswith(word[0])
    ]  # test.csv, test/
    if len(alike or best) == 1:
        return (alike or best)[0]
    raise Mistake(
        f"the images of column '{name}' of {reader.sheet.name} could be those in {listing(map(shown, best), 4)}. "
        "Say which with data.image_root."
    )


def _hits(folder: Path, cells: Sequence[str]) -> int:
    return sum(_file(folder, cell) is not None for cell in cells)


def _file(folder: Path, cell: str) -> Path | None:
    path = os.path.join(folder, cell.replace("\\", "/"))
    names = (path + suffix for suffix in SUFFIXES)
    return next((Path(name) for name in names if IMAGE_NAME.search(name) and os.path.isfile(name)), None)


def looks_like_names(cells: Cells) -> bool:
    """Or like codes or addresses: a few words, most of them with a capital or a digit."""
    words = [word for text in cells.sample.to_pylist() for word in re.findall(r"\w+", text)]
    marked = sum(word[0].isupper() or any(map(str.isdigit, word)) for word in words)
    return len(words) <= 8 * len(cells.sample) and marked > 0.6 * len(words)


def telling(
    reader: Reader, names: Iterable[str], inputs: Columns, x: np.ndarray, y: np.ndarray, train: np.ndarray, trusts: bool
) -> list[str]:
    """Those of the free texts that say something of the target, beyond what the other columns do.

    Any other would give the model thousands of ways to learn its rows by heart. With `trusts`, prose needs no proof.
    """
    rows, found, left = np.random.default_rng(0).permutation(train)[:MOST_JUDGED], [], None
    for name in names:
        is_prose = not looks_like_names(reader.cells[name])
        if is_prose and (trusts or len(rows) < FEWEST_JUDGED):
            found.append(name)
            continue
        left = _unexplained(inputs, x[rows], y[rows]) if left is None else left
        texts = reader.cells[name].text().take(rows).to_pylist()
        found += [name] * (_evidence(texts, left) > (FOR_PROSE if is_prose else FOR_NAMES))
    return found


def _unexplained(inputs: Columns, x: np.ndarray, y: np.ndarray) -> Any:
    """What a ridge regression on the other columns leaves of the targets."""
    if y.ndim == 1:
        y = y[:, None] == np.argsort(-np.bincount(y), kind="stable")[:MOST_CLASSES]
    known = inputs.module(torch.float32)(torch.from_numpy(x))[:, : len(x) // 2].double()
    wanted = torch.from_numpy(y[:, :MOST_CLASSES].astype(float))
    known, wanted = known - known.mean(0), wanted - wanted.mean(0)
    return wanted - known @ torch.linalg.solve(known.T @ known + torch.eye(known.shape[1]), known.T @ wanted)


def _evidence(texts: list[str | None], left: Any) -> float:
    """How much more alike the targets of rows with alike texts are than chance has it, in standard errors."""
    features = torch.from_numpy(ngrams.transform(ngrams.fit(texts), texts, 2048).toarray())
    features -= features.mean(0)
    left = (left / left.abs().max().clamp(min=1e-30)).float()
    codes = torch.from_numpy(np.unique([text[:200] if text else "" for text in texts], return_inverse=True)[1])
    pairs = ((features @ features.T) * (left @ left.T)).masked_fill_(codes[:, None] == codes, 0)  # copies prove nothing
    return float(pairs.sum() / (2**0.5 * pairs.norm()).clamp(min=1e-30))
