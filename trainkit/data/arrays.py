"""NumPy and idx files. Nothing is ever unpickled."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from trainkit.data import summary
from trainkit.data.assemble import Arrays, assemble
from trainkit.data.dataset import IN_MEMORY_BYTES, Data, blocks
from trainkit.data.description import FEW, MAX_CLASSES, REGRESSION, Description
from trainkit.data.idx import MAX_UNPACKED_BYTES, NAME, idx_pairs, read_idx
from trainkit.data.splits import SPLIT_NAMES, Splitter
from trainkit.errors import Mistake, listing
from trainkit.files import shown

ROLES = dict.fromkeys(["x", "images", "inputs", "features", "data"], "x")
ROLES |= dict.fromkeys(["y", "labels", "targets", "label", "target"], "y")
Found = dict[str, dict[str, np.ndarray]]  # split, then x or y


def arrays(
    splitter: Splitter, path: str, target: str | None = None, test_path: str | None = None, task: str | None = None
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
    description = describe_inputs(found["train"]["x"])
    alike = [pair["y"] for pair in found.values() if pair["y"].shape[1:] == found["train"]["y"].shape[1:]]
    describe_targets(description, alike, task)
    given = {split: labelled(description, pair["x"], pair["y"], f"the {split} data") for split, pair in found.items()}
    data = assemble(Path(path).name, description, given, splitter)
    data.report += summary.of_target(data, "y", inferred=task is None and found["train"]["y"].dtype.kind in "iuf")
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


def describe_inputs(x: np.ndarray) -> Description:
    shape = list(x.shape[1:]) or [1]
    channels_last = len(shape) == 3 and shape[2] <= 4 and shape[0] not in (1, 3)
    if channels_last:
        shape = [shape[2], *shape[:2]]
    elif len(shape) == 2 and min(shape) >= 4 and (x.dtype == np.uint8 or shape[0] == shape[1]):
        shape = [1, *shape]  # grey images; any other two axes are left alone, as for a sequence
    return Description("arrays", shape, _usable(x[:1]).dtype.name, reading={"channels_last": channels_last})


def _usable(x: np.ndarray) -> np.ndarray:
    """In a type that torch can index and convert."""
    if x.dtype.kind not in "biuf":
        raise Mistake(f"inputs must be numbers, not {x.dtype}. For text columns, use data=table.")
    plain = x.dtype.isnative and x.dtype.name in ("uint8", "int16", "int32", "int64", "float16", "float32", "float64")
    return x if plain else np.array(x, np.float64 if x.dtype.itemsize > 4 else np.float32)


def as_inputs(description: Description, x: np.ndarray, what: str) -> np.ndarray:
    """(rows, *raw_shape), from rows or from a single one, with channels first or last or, if just one, left out."""
    x, shape = _usable(x), tuple(description.raw_shape)
    forms = {shape: False}
    if description.is_image:
        channels, *sides = shape
        forms[(*sides, channels)] = shape != (*sides, channels) or bool(description.reading.get("channels_last"))
        forms |= {tuple(sides): False} if channels == 1 else {}
    elif shape == (1,):
        forms[()] = False
    if x.shape[1:] not in forms and x.shape in forms:
        x = x[None]
    if x.ndim == 0 or x.shape[1:] not in forms or not len(x):
        raise Mistake(f"{what} has shape {x.shape}, but rows of shape {' or '.join(map(str, forms))} are needed.")
    x = np.moveaxis(x, 3, 1) if forms[x.shape[1:]] else x.reshape(len(x), *shape)
    start = 0
    for block in blocks(x) if x.dtype.kind == "f" else ():
        if len(bad := np.flatnonzero(~np.isfinite(block.reshape(len(block), -1)).all(1))):
            raise Mistake(f"{what} has NaN or infinity in row {start + bad[0]} (from 0). Fill it, or use data=table.")
        start += len(block)
    return x if isinstance(x, np.memmap) else np.require(x, requirements=["C", "W"])


def _labels(y: np.ndarray) -> np.ndarray | None:
    """One label for each row, also from one-hot rows; None if `y` cannot be that."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    if y.size != len(y):
        return None
    whole = y.dtype.kind == "f" and np.isfinite(y).all() and (y == np.rint(y)).all()
    return y.ravel().astype(np.int64) if whole else y.ravel()


def describe_targets(description: Description, ys: list[np.ndarray], task: str | None) -> None:
    if any(y.ndim == 0 for y in ys) or len({y.shape[1:] for y in ys}) > 1:
        raise Mistake(
            f"the targets have shapes {listing(y.shape for y in ys)}, but need one row for each input, all alike."
        )
    y = np.concatenate(ys)
    labels = None if task == REGRESSION else _labels(y)
    values = np.unique(labels) if labels is not None else np.empty(0)
    # Images labelled 0, 1, 2 and so on are classes however many there are.
    numbered = description.is_image and y.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values)))
    few = values.dtype.kind in "iu" and (len(values) <= FEW or numbered or y.size > len(y))
    if labels is not None and (task or few or values.dtype.kind in "bUS"):
        if not 2 <= len(values) <= MAX_CLASSES:
            raise Mistake(f"the targets have {len(values):,} classes, and from 2 to {MAX_CLASSES:,} are needed.")
        description.classes = values.astype(str).tolist()
    elif task == "classification" or y.dtype.kind not in "biuf":
        raise Mistake(f"targets of shape {y.shape} and type {y.dtype} do not suit {task or 'either task'}.")
    else:
        width = y.size // len(y)
        description.targets, description.target_shape = (
            ["y"] if width == 1 else [f"y{i}" for i in range(width)],
            list(y.shape[1:]),
        )


def as_targets(description: Description, y: np.ndarray, what: str) -> np.ndarray:
    if not description.classes:
        if y.dtype.kind not in "biuf" or y.size != len(y) * description.out_features or not np.isfinite(y).all():
            raise Mistake(f"{what} needs {description.out_features} finite numbers as each row's target.")
        return np.array(y, np.float64).reshape(len(y), -1)
    labels = _labels(y)
    if labels is None:
        raise Mistake(f"{what} has targets of shape {y.shape}, but needs one label for each row.")
    values, codes = np.unique(labels, return_inverse=True)
    index = {name: number for number, name in enumerate(description.classes)}
    if description.kind == "images" and values.dtype.kind in "iu" and not set(values.astype(str)) <= set(index):
        index = {str(number): number for number in index.values()}  # as Fashion-MNIST's own files number its classes
    if unknown := [name for name in values.astype(str) if name not in index]:
        raise Mistake(
            f"{what} has labels that are not among the classes ({listing(description.classes)}): {listing(unknown)}."
        )
    return np.array([index[name] for name in values.astype(str)], np.int64)[codes]


def labelled(description: Description, x: np.ndarray, y: np.ndarray, what: str) -> Arrays:
    x = as_inputs(description, x, what)
    if y.shape[:1] != x.shape[:1]:
        raise Mistake(f"{what} has {len(x):,} inputs, but its targets have shape {y.shape}.")
    return x, as_targets(description, y, what)
