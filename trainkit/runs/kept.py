"""What a run keeps of its data: data.json, which says how it is read, and splits.npz, with each split's rows."""

import io
import zipfile
from typing import Any

import numpy as np
from torch import nn

from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.fields.columns import MOST_ONE_HOT
from trainkit.data.folds import FOLD
from trainkit.data.splits import Rows
from trainkit.errors import Mistake, listing
from trainkit.files import read_json, shown, write, write_json
from trainkit.runs import migration
from trainkit.runs.folder import MENDED, RunFolder


def description(folder: RunFolder) -> Description:
    path, advice = folder.path / "data.json", "Restore it from a copy." if migration.is_old(folder) else MENDED
    try:
        return Description.restored(migration.description(read_json(path), folder))
    except Mistake as mistake:
        raise Mistake(f"{mistake} {advice}") from None
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise Mistake(f"{shown(path)} is damaged: {reason}. {advice}") from None


def rows(folder: RunFolder) -> Rows:
    path = folder.path / "splits.npz"
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name].astype(np.int64) for name in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Mistake(f"{shown(path)} is damaged: {error}. {MENDED}") from None


def is_whole(folder: RunFolder) -> bool:
    try:
        return description(folder).source == "loaders" or migration.is_old(folder) or bool(rows(folder))
    except Mistake:
        return False


def store(folder: RunFolder, data: Data) -> None:
    rows = {name: split.rows for name, split in data.splits.items() if not split.edges}
    rows |= {f"{FOLD}{n}": fold for split in data.splits.values() for n, fold in enumerate(split.folds())}
    numbers: dict[str, Any] = {name: index.numpy().astype(np.uint32) for name, index in rows.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **numbers)
    write(folder.path / "splits.npz", buffer.getbuffer())
    write_json(folder.path / "data.json", data.description.stored())


def by_label(source: RunFolder, ours: Description, weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """`weights` with the table model's vectors moved to where their labels are now."""
    own, name = model.state_dict(), "embedding.vectors"
    if name not in own or name not in weights or not is_whole(source):
        return weights
    before, now = (getattr(each.inputs, "embedded", []) for each in (description(source), ours))
    places = {label: place for place, label in enumerate(before, 1)}
    rows, trust = [0, *(places.get(label, 0) for label in now)], own["embedding.trust"].cpu()
    vectors = (weights[name] * weights["embedding.trust"])[rows] / trust.clamp(min=1e-9)
    return weights | {name: vectors, "embedding.trust": trust}


def other_meanings(source: RunFolder, ours: Description) -> str:
    """What to add to the report on weights from `source`, which may fit in shape and yet be for other things."""
    if not is_whole(source):
        return ""
    theirs = description(source)
    before, now = ([column["name"] for column in each.inputs.identity] for each in (theirs, ours))
    if before != now and sorted(before) == sorted(now):
        raise Mistake(
            f"init={shown(source.path)} has its weights for these columns in another order. "
            f"Put them in its order: {listing(theirs.reading['order'], 40)}."
        )
    pairs = zip(theirs.inputs.identity, ours.inputs.identity)
    same_inputs = before == now and all(_hot(theirs, a) == _hot(ours, b) for a, b in pairs)
    others = ["columns or categories"] * (not same_inputs) + ["classes"] * (
        theirs.target.classes != ours.target.classes
    )
    return f"; it had other {' and '.join(others)}, which have to be learned anew" if others else ""


def _hot(description: Description, column: dict[str, Any]) -> list[str]:
    """The labels whose weights go by their place."""
    has_vectors = len(column["levels"]) > MOST_ONE_HOT and getattr(description.inputs, "seen", None)
    return [] if has_vectors else column["levels"][:MOST_ONE_HOT]
