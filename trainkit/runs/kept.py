"""What a run keeps of its data: data.json, which says how it is read, and splits.npz, with each split's rows."""

import io
import zipfile
from dataclasses import asdict
from typing import Any

import numpy as np

from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.splits import Rows
from trainkit.errors import Mistake
from trainkit.files import lacking, read_json, shown, write, write_json
from trainkit.runs import migration
from trainkit.runs.folder import MENDED, RunFolder

# A missing key must not fall back to its default: with no scaling, predictions would be wrong.
DESCRIBED = {key: type(value) for key, value in asdict(Description("", [], "")).items()}


def description(folder: RunFolder) -> Description:
    path = folder.path / "data.json"
    try:
        values = migration.description(read_json(path), folder)
        if missing := lacking(values, DESCRIBED):
            raise KeyError(missing[0])
        return Description(**values)
    except Mistake as mistake:
        raise Mistake(f"{mistake} {MENDED}") from None
    except (KeyError, TypeError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise Mistake(f"{shown(path)} is damaged: {reason}. {MENDED}") from None


def rows(folder: RunFolder) -> Rows:
    path = folder.path / "splits.npz"
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name].astype(np.int64) for name in ("train", "val", "test") if name in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Mistake(f"{shown(path)} is damaged: {error}. {MENDED}") from None


def is_whole(folder: RunFolder) -> bool:
    try:
        return bool(description(folder) and (migration.is_old(folder) or rows(folder)))
    except Mistake:
        return False


def store(folder: RunFolder, data: Data) -> None:
    numbers: dict[str, Any] = {name: split.rows.numpy().astype(np.uint32) for name, split in data.splits.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **numbers)
    write(folder.path / "splits.npz", buffer.getbuffer())
    write_json(folder.path / "data.json", asdict(data.description))
