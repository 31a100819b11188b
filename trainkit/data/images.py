"""Images in a folder for each class."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from trainkit.data import summary
from trainkit.data.assemble import assemble
from trainkit.data.dataset import Data
from trainkit.data.decode import cached
from trainkit.data.description import MAX_CLASSES, Description
from trainkit.data.splits import SPLIT_NAMES, Splitter
from trainkit.errors import Mistake, counted, listing, nearest
from trainkit.files import shown

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".heic",
}
Classes = dict[str, list[Path]]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "@")) or name == "__MACOSX"


def image_files(folder: Path, strays: list[Path] | None = None) -> list[Path]:
    """Every image at any depth, in order of name. Other visible files are added to `strays`."""
    found, visited = [], set()
    for place, folders, files in os.walk(folder, followlinks=True):
        again = os.path.realpath(place) in visited  # a link that leads back up
        visited.add(os.path.realpath(place))
        folders[:] = [] if again else sorted(name for name in folders if not is_hidden(name))
        for path in (Path(place, name) for name in sorted(files) if not again and not is_hidden(name)):
            if path.suffix.lower() in SUFFIXES and path.exists():
                found.append(path)
            elif strays is not None:
                strays.append(path)
    return found


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise Mistake(f"{shown(folder)} {'is not a folder' if folder.exists() else 'does not exist'}.")
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def class_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def by_class(folder: Path, strays: list[Path]) -> Classes:
    classes = {path.name: files for path in subfolders(folder) if (files := image_files(path, strays))}
    strays += [path for path in sorted(folder.iterdir()) if path.is_file() and not is_hidden(path.name)]
    return classes


def match_class(name: str, classes: list[str]) -> int | None:
    """By its exact name first, since `a` and `A` may be two classes."""
    if name in classes:
        return classes.index(name)
    return next((index for index, known in enumerate(classes) if class_key(known) == class_key(name)), None)


def images(splitter: Splitter, path: str, test_path: str | None = None, size: int | None = None) -> Data:
    root = Path(path)
    while len(inside := subfolders(root)) == 1 and subfolders(inside[0]) and inside[0].name.lower() not in SPLIT_NAMES:
        root = inside[0]  # an archive that unpacked into a folder of its own
    folders = {SPLIT_NAMES[folder.name.lower()]: folder for folder in inside if folder.name.lower() in SPLIT_NAMES}
    folders = (folders if "train" in folders else {"train": root}) | ({"test": Path(test_path)} if test_path else {})
    strays: list[Path] = []
    found: dict[str, Classes] = {
        split: by_class(folders[split], strays) for split in ("train", "val", "test") if split in folders
    }
    for split in ("train", "test") if test_path else ("train",):
        if len(found[split]) < (2 if split == "train" else 1):
            raise Mistake(
                f"{shown(folders[split])} has {len(found[split])} folders with images. It needs one for each class, "
                "as in cats/1.jpg and dogs/1.jpg."
            )

    classes, notes = list(found["train"]), []
    for split, name in [(part, name) for part in found for name in found[part]]:
        if match_class(name, classes) is None:
            if close := nearest(name, found["train"].keys() - found[split].keys(), 0.8):
                raise Mistake(
                    f"{shown(folders[split] / name)} matches no class in train. Should it be named '{close}'?"
                )
            classes.append(name)
            notes.append(f"note: class {name} is in {split} but not in train, so it cannot be learned")
    if len(classes) > MAX_CLASSES:
        raise Mistake(f"{shown(root)} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    notes += [f"{shown(folders[split])} has no class folders, so it is not used" for split in found if not found[split]]
    if strays:
        notes.append(f"skipped {counted(len(strays), 'other file')}: {listing((stray.name for stray in strays), 3)}")

    paths = [file for split in found.values() for files in split.values() for file in files]
    x, given, start = cached(paths, list(folders.values()), size), {}, 0
    for split in filter(found.get, found):
        labels = [match_class(name, classes) for name in found[split]]
        y = np.repeat(np.array(labels, np.int64), [len(files) for files in found[split].values()])
        given[split], start = (x[start : start + len(y)], y), start + len(y)
    data = assemble(root.name, Description("images", list(x.shape[1:]), "uint8", classes), given, splitter)
    data.report += [*notes, *summary.of_target(data, "folder", inferred=False)]
    return data
