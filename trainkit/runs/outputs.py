"""The file that the user names for predictions or an export: never one whose loss would matter."""

import mmap
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from trainkit.errors import Mistake
from trainkit.files import delivering, naming, replacing, shown
from trainkit.runs.folder import RunFolder, holder_of

TEXT_SUFFIXES = ("", ".csv", ".txt")
Output = AbstractContextManager[BinaryIO]


def for_predictions(path: str | Path, run: RunFolder, inputs: Any) -> Output:
    """Refuses at once, so that no work is wasted. The file is touched only inside the `with`."""
    named = inputs if isinstance(inputs, list) else [inputs]
    files = [Path(item).expanduser() for item in named if isinstance(item, str | os.PathLike)]
    path = Path(path).expanduser()
    output = _output(path, run, files, _is_predictions)
    if path.suffix.lower() not in TEXT_SUFFIXES:
        _refuse_unless_earlier(path, _is_predictions, "is not a CSV file")
    return output


def for_export(path: str | Path, run: RunFolder) -> Output:
    path = Path(path).expanduser()
    output = _output(path, run, [], _is_export)
    _refuse_unless_earlier(path, _is_export, "is not an earlier export")
    return output


def _refuse_unless_earlier(path: Path, is_earlier: Callable[[Path], bool], why: str) -> None:
    with naming(path, Mistake):
        if path.is_file() and path.stat().st_size and not _is_planted(path) and not is_earlier(path):
            raise _lost(path, why)


def _output(path: Path, run: RunFolder, inputs: Sequence[Path], is_earlier: Callable[[Path], bool]) -> Output:
    planted = _is_planted(path)
    with naming(path, Mistake):
        real = Path(os.path.realpath(path.parent), path.name) if planted else Path(os.path.realpath(path))
        if (holder := holder_of(real)) and holder.owns(real):
            raise _lost(path, f"is one of the files of {shown(holder.path)}")
        if path.is_file():
            # A folder of inputs may well hold the last predictions for them.
            deep, found = not is_earlier(path), path.stat()
            for what, places in (
                ("is the input too", inputs),
                ("is the run's data", _data(run)),
                (f"is one of the files of {shown(run.path)}", _own_files(run)),  # under another name
            ):
                if any(_is_same(file, found) for place in places for file in _files(place, deep)):
                    raise _lost(path, what)
    return replacing(path, Mistake) if planted else delivering(path)


def _is_planted(path: Path) -> bool:
    """A link inside a run may have come with someone else's folder, and so is replaced, never followed."""
    return os.path.islink(path) and holder_of(Path(os.path.realpath(path.parent), path.name)) is not None


def _data(run: RunFolder) -> list[Path]:
    data = run.config["data"]
    # A Dataset of the user's own names its arguments as it likes, so any of them may be a path.
    keys = ("path", "test_path", "target") if data["_target_"].startswith("trainkit.") else data
    texts = [value for value in map(data.get, keys) if value and isinstance(value, str)]
    return [Path(run.record.get("cwd", ""), os.path.expanduser(text)) for text in texts]


def _own_files(run: RunFolder) -> Iterator[Path]:
    for folder in filter(None, (run, holder_of(run.path))):
        yield from filter(folder.owns, folder.path.iterdir())


def _files(place: Path, deep: bool) -> Iterator[Path]:
    yield place
    for folder, _, names in os.walk(place, followlinks=True) if deep and os.path.isdir(place) else ():
        yield from (Path(folder, name) for name in names)


def _is_same(file: Path, other: os.stat_result) -> bool:
    return os.path.exists(file) and os.path.samestat(file.stat(), other)


def _is_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"[^,]*,prediction", file.readline(1000)))


def _is_export(path: Path) -> bool:
    """Both formats are known by the metadata that trainkit puts in them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/extra/metadata.json") for name in archive.namelist())
    with path.open("rb") as file:
        if file.read(1) != b"\x08":  # an ONNX file starts with its version field
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(b"input_shape") >= 0


def _lost(path: Path, why: str) -> Mistake:
    return Mistake(f"{shown(path)} {why}, and would be lost. Name another file.")
