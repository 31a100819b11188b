"""Images in a folder for each class."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from trainkit.data import depth, fields
from trainkit.data.assemble import Arrays, cut, scaled
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.fields.classes import MAX_CLASSES
from trainkit.data.image_cache import ImageCache
from trainkit.data.media.items import ALONE, IMAGE, Items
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
WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|10k")
SPLIT_WORDS = SPLIT_NAMES | {"10k": "test", "validate": "val", "dev": "val"}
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


def split_of(name: str) -> str | None:
    """The split that a folder is named for, as in Train, training_set, seg_test, ValData or train2017."""
    words = [re.sub("(set|data|dataset|images|imgs|dir)s?$", "", word.lower()) for word in WORDS.findall(name)]
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def unwrapped(folder: Path) -> Path:
    """Archives often unpack into a folder of their own."""
    while len(inside := subfolders(folder)) == 1 and subfolders(inside[0]):
        if split_of(inside[0].name) and inside[0].name != folder.name:
            break
        folder = inside[0]
    return folder


def split_folders(root: Path) -> tuple[dict[str, Path], list[Path]]:
    """The folder of each split, and the folders beside them. `root` is train if its own folders are the classes."""
    root = unwrapped(root)
    inside, named = subfolders(root), defaultdict(list)
    # A class may be called train, as a vehicle is, but then it holds images and no classes.
    nested = [folder for folder in inside if len(subfolders(unwrapped(folder))) > 1]
    for folder in inside:
        named[split_of(folder.name)].append(folder)
    if not set(named["train"]) & set(nested):
        layouts = Counter(tuple(class_key(each.name) for each in subfolders(unwrapped(folder))) for folder in nested)
        if any(split_of(folder.name) for folder in nested) and (len(inside) == 1 or max(layouts.values()) > 1):
            raise Mistake(
                f"the folders in {shown(root)} ({listing(folder.name for folder in inside)}) look like splits, "
                "but none is named train. Give the training images' folder as data.path, and data.test_path if any."
            )
        return {"train": root}, []
    splits = {}
    for split in (split for split in ("train", "val", "test") if named[split]):
        plainest = [folder for folder in named[split] if folder.name.lower() in SPLIT_NAMES] or named[split]
        if len(plainest) > 1:
            raise Mistake(
                f"{listing(map(shown, plainest))} could each be the {split} split. Keep one of them in that folder, "
                "or give data.path and data.test_path."
            )
        splits[split] = plainest[0]
    return {split: unwrapped(each) for split, each in splits.items()}, [f for f in inside if f not in splits.values()]


def images(splitter: Splitter, path: str, test_path: str | None = None, size: int | None = None) -> Data:
    root = unwrapped(Path(path))
    folders, unused = split_folders(root)
    folders |= {"test": unwrapped(Path(test_path))} if test_path else {}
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
    notes += [f"not used: {listing(folder.name for folder in unused)}"] * bool(unused)
    inner = {tuple(each.name for each in subfolders(folders["train"] / name)) for name in found["train"]}
    if len(inner) == 1 and len(shared := inner.pop()) > 1:
        notes.append(
            f"note: every class has the folders {listing(shared, 4)}. "
            "If those are the classes, name the outer ones train, val or test"
        )

    labels = {
        split: np.repeat([match_class(name, classes) for name in named], [len(files) for files in named.values()])
        for split, named in found.items()
        if named
    }
    paths = [file for split in found.values() for files in split.values() for file in files]
    data = _decoded(root.name, ImageCache(paths, list(folders.values()), size), classes, labels, splitter)
    files = {split: [file for each in found[split].values() for file in each] for split in labels}
    data = data.with_media({split: {ALONE: Items(IMAGE, own)} for split, own in files.items()})
    data.origin = lambda split, rows: [("file", [shown(files.get(split, files["train"])[row]) for row in rows])]
    data.report += [*notes, *data.summary("folder", inferred=False)]
    return data


def _decoded(name: str, cache: ImageCache, classes: list[str], ys: dict[str, np.ndarray], splitter: Splitter) -> Data:
    """`ys` has the labels of each of the source's splits, in the order of the cache's images."""

    def read(ranges: dict[str, list[float]]) -> tuple[Description, dict[str, Arrays]]:
        x, ends = cache.pixels(ranges), np.cumsum([len(y) for y in ys.values()])
        given = {split: (x[end - len(y) : end], y) for (split, y), end in zip(ys.items(), ends)}
        image = fields.Image(list(x.shape[1:]), "uint8", ranges=ranges)
        return Description("images", image, fields.Classes(classes=classes, by_number=True)), given

    extremes = [] if splitter.kept else cache.extremes()
    ranges = getattr(splitter.kept.description.inputs, "ranges", {}) if splitter.kept else depth.fit(extremes)
    description, given = read(ranges)
    rows, notes = cut(description, given, splitter)
    # The split had to see the pixels, to find copies. Now the training images alone can settle their scale.
    if extremes and (fitted := ranges | depth.fit(extremes[row] for row in rows["train"])) != ranges:
        description, given = read(ranges := fitted)
    notes += [f"{kind} pixels: {ends[0]:g} is black, {ends[-1]:g} white" for kind, ends in ranges.items() if extremes]
    return scaled(name, description, given, rows, notes)
