"""NumPy and idx files. Nothing is ever unpickled."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data import targets
from trainkit.data.assemble import Arrays, assemble
from trainkit.data.dataset import Data, Split
from trainkit.data.description import Description
from trainkit.data.fields import Array
from trainkit.data.idx import MAX_UNPACKED_BYTES, NAME, idx_pairs, read_idx
from trainkit.data.rows import IN_MEMORY_BYTES
from trainkit.data.splits import SPLIT_NAMES, Splitter
from trainkit.data.targets import Purpose
from trainkit.errors import Mistake, listing
from trainkit.files import shown

ROLES = dict.fromkeys(["x", "images", "inputs", "features", "data"], "x")
ROLES |= dict.fromkeys(["y", "labels", "targets", "label", "target"], "y")
Found = dict[str, dict[str, np.ndarray]]  # split, then x or y


def arrays(
    splitter: Splitter, path: str, target: str | None = None, test_path: str | None = None, purpose: Purpose = Purpose()
) -> Data:
    found = read_arrays(Path(path))
    if len(found) == 1:
        found = {"train": next(iter(found.values()))}
    if target:
        found.setdefault("train", {})["y"] = read_npy(Path(target))
    if test_path:
        found["test"] = held_out(read_arrays(Path(test_path)))
    for split in {"train", *found}:
        if len(found.get(split, ())) < 2:
            raise Mistake(
                f"{shown(test_path if split == 'test' and test_path else path)} has no {split} inputs with targets. "
                "Use an .npz with x and y (or x_train, y_train, x_test, y_test), "
                "or data.path=x.npy with data.target=y.npy."
            )
    inputs = Array.of(found["train"]["x"])
    alike = [pair["y"] for pair in found.values() if pair["y"].shape[1:] == found["train"]["y"].shape[1:]]
    description = Description("arrays", inputs, targets.describe(alike, inputs, purpose.as_stored(splitter)))
    given = {split: labelled(description, pair["x"], pair["y"], f"the {split} data") for split, pair in found.items()}
    data = assemble(Path(path).name, description, given, splitter)
    data.report += data.summary("y", inferred=not purpose.task and found["train"]["y"].dtype.kind in "iuf")
    return data


def read_npy(path: Path) -> np.ndarray:
    if NAME.fullmatch(path.name):
        return read_idx(path)
    try:
        array = np.load(path, mmap_mode="r" if path.stat().st_size > IN_MEMORY_BYTES else None, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise _unreadable(path, error) from None
    if not isinstance(array, np.ndarray):
        raise Mistake(f"{shown(path)} holds several arrays, where one is needed.")
    return array


def _unreadable(path: Path, error: Exception) -> Mistake:
    reason = (
        "it is not an array of plain numbers or text, and pickles are not loaded"
        if "pickle" in str(error) or "object" in str(error).lower()
        else error
    )
    return Mistake(f"cannot read {shown(path)}: {reason}.")


def read_arrays(path: Path) -> Found:
    """Sorts the arrays in a file or folder by their names. An array with no telling name is the training input."""
    if not path.exists():
        raise Mistake(f"{shown(path)} does not exist.")
    if path.is_dir():
        files = {file.stem: file for file in sorted(path.glob("*.npy"))}
        files |= {f"{stem}-{part}": file for stem, pair in idx_pairs(path).items() for part, file in pair.items()}
        named = {name: read_npy(file) for name, file in files.items() if _role(name)}
    elif match := NAME.fullmatch(path.name):
        named = {part: read_idx(file) for part, file in idx_pairs(path.parent)[match["stem"].lower()].items()}
    elif zipfile.is_zipfile(path):
        try:
            with np.load(path, allow_pickle=False) as archive:
                if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED_BYTES:
                    raise ValueError(
                        f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save .npy files, which stay on disk"
                    )
                names = {"arr_0": "x", "arr_1": "y"} if len(archive.files) > 1 else dict.fromkeys(archive.files, "x")
                named = {names.get(name, name): archive[name] for name in archive.files if _role(names.get(name, name))}
                if not named:
                    raise ValueError(f"it has no array named x or x_train, only {listing(archive.files)}")
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise _unreadable(path, error) from None
    else:
        named = {"x": read_npy(path)}
    found: Found = {}
    for name, array in named.items():
        split, role = _role(name) or ("", "")
        if role in found.setdefault(split, {}):
            raise Mistake(f"{shown(path)} has more than one array that could be the {split} {role}. Keep one.")
        found[split][role] = array
    if not found:
        raise Mistake(f"{shown(path)} has no arrays: no x.npy and y.npy, and no idx files.")
    return found


def _role(name: str) -> tuple[str, str] | None:
    words = re.split(r"[-_. ]", name.lower())
    role = next((ROLES[word] for word in reversed(words) if word in ROLES), None)
    split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
    return (split, role) if role else None


def held_out(found: Found) -> dict[str, np.ndarray]:
    """The arrays to score or to predict: a file's test split if it has one."""
    return found.get("test") or next(iter(found.values()))


def labelled(description: Description, x: Any, y: np.ndarray, what: str) -> Arrays:
    x = description.inputs.read(x, what)
    if y.shape[:1] != (count := len(Split.of(x, None)),):
        raise Mistake(f"{what} has {count:,} inputs, but its targets have shape {y.shape}.")
    return x, description.target.encode(y, what)
