"""Whatever a user hands to `predict` or `evaluate`, in the raw form of the run's own data."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainkit.data import arrays, decode, fields, images
from trainkit.data.dataset import Inputs
from trainkit.data.description import Description
from trainkit.data.fields.array import as_array
from trainkit.data.idx import idx_pairs
from trainkit.data.media.items import ALONE, IMAGE, Items
from trainkit.errors import Mistake, listing
from trainkit.files import shown


def read_inputs(description: Description, source: Any, labelled: bool) -> Inputs:
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if not source.exists():
            raise Mistake(f"{source} does not exist.")
    if description.source == "table":
        names_images = isinstance(source, Path) and (source.is_dir() or source.suffix.lower() in images.SUFFIXES)
        if names_images and any(part.kind == IMAGE for part in description.media):
            return _images_for_a_table(description, source, labelled)
        return _table(description, source, labelled)
    if isinstance(source, Image.Image) or _is_list_of(source, str | os.PathLike | Image.Image):
        return _pictures(description, source if isinstance(source, list) else [source], None, labelled)
    if not isinstance(source, Path):
        if labelled and not (isinstance(source, tuple) and len(source) == 2):
            raise Mistake("to evaluate arrays, give a pair: (inputs, targets).")
        x, y = (source[0], as_array(source[1])) if labelled else (source, None)
        return _arrays(description, x, y, "the input")
    if source.suffix.lower() in images.SUFFIXES and source.is_file():
        return _pictures(description, [source], source.parent, labelled)
    if source.is_dir() and not idx_pairs(source) and (files := images.image_files(source)):
        return _pictures(description, files, source, labelled)
    found = arrays.held_out(arrays.read_arrays(source))
    if "x" not in found or (labelled and "y" not in found):
        raise Mistake(f"{shown(source)} has no inputs{' with targets' * labelled}. Use an .npz with x and y.")
    return _arrays(description, found["x"], found["y"] if labelled else None, shown(source))


def _is_list_of(source: Any, kind: Any) -> bool:
    return isinstance(source, list) and bool(source) and all(isinstance(item, kind) for item in source)


def _table(description: Description, source: Any, labelled: bool) -> Inputs:
    from trainkit.data.tables.encode import encode

    if isinstance(source, Path) and source.suffix.lower() == ".npy":
        source = arrays.read_npy(source)
    if isinstance(source, np.ndarray | torch.Tensor) or _is_list_of(source, list | tuple | int | float):
        rows, names = np.atleast_2d(np.asarray(source)), description.reading["order"]
        if rows.ndim != 2 or rows.shape[1] != len(names):
            raise Mistake(f"an array for this run needs {len(names)} columns, in this order: {listing(names, 40)}.")
        source = dict(zip(names, rows.T))
    return encode(description, source, labelled)


def _images_for_a_table(description: Description, source: Path, labelled: bool) -> Inputs:
    """They stand for a table of their names, if the run needs no more."""
    needed = [*description.reading["order"], *description.target.names * labelled]
    if needed[1:]:
        raise Mistake(f"images alone are not enough here. Give a table with the columns {listing(needed, 40)}.")
    root, files = (source, images.image_files(source)) if source.is_dir() else (source.parent, [source])
    if not files:
        raise Mistake(f"{shown(source)} has no images.")
    found = _table(description, {needed[0]: [str(file.absolute()) for file in files]}, labelled)
    return replace(found, ids=[file.relative_to(root).as_posix() for file in files], id_name=needed[0])


def _arrays(description: Description, x: Any, y: np.ndarray | None, what: str) -> Inputs:
    return Inputs(description.inputs.read(x, what)) if y is None else Inputs(*arrays.labelled(description, x, y, what))


def _pictures(description: Description, sources: list[Any], root: Path | None, labelled: bool) -> Inputs:
    field, shape, classes = description.inputs, description.inputs.raw_shape, description.target.classes
    if not isinstance(field, fields.Image) or not field.takes_files:
        raise Mistake(f"this run was not trained on image files. Give it an array with rows of shape {tuple(shape)}.")
    if isinstance(sources[0], Image.Image):
        if labelled:
            raise Mistake("to evaluate images, give a folder that has a folder for each class.")
        return Inputs(decode.decode_all(sources, shape, field.ranges), media={ALONE: Items(IMAGE, sources)})
    paths = [Path(source) for source in sources]
    names = [path.relative_to(root).as_posix() if root else str(path) for path in paths]
    y = None
    if labelled:
        if root and "test" in (splits := images.split_folders(root)[0]):
            return _pictures(description, images.image_files(splits["test"]), splits["test"], labelled)
        folders = [
            name.partition("/")[0] if "/" in name and root else path.parent.name for name, path in zip(names, paths)
        ]
        labels = {folder: images.match_class(folder, classes) for folder in folders}
        if unknown := [folder for folder, label in labels.items() if label is None]:
            raise Mistake(
                f"images must be in folders named for the classes ({listing(classes)}), not {listing(unknown)}."
            )
        y = np.array([labels[folder] for folder in folders], np.int64)
    x = decode.decode_all(paths, shape, field.ranges)
    found = Inputs(x, y, names, "file", media={ALONE: Items(IMAGE, paths)})
    return replace(found, origin=lambda rows: [("file", [shown(paths[row]) for row in rows])])
