"""From a table to a data set: choose the columns, split the rows, fit on the training rows."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from trainkit.data.assemble import missing_splits, with_splits
from trainkit.data.dataset import Data, Inputs, Origin, has_target
from trainkit.data.description import Description
from trainkit.data.fields import Columns
from trainkit.data.media.items import IMAGE, TEXT
from trainkit.data.rows import fingerprint
from trainkit.data.splits import Kept, Rows, Splitter
from trainkit.data.tables import encode, ids, media, report
from trainkit.data.tables import target as targets
from trainkit.data.tables.columns import EMPTY, LABELS, Column, Reader, side_by_side
from trainkit.data.tables.files import read_file
from trainkit.data.tables.fitting import fit
from trainkit.data.tables.sheet import AUTO, Expected, Reading
from trainkit.data.tables.splitting import Splitting
from trainkit.data.targets import CLASSIFICATION, Purpose
from trainkit.errors import Mistake, Problems, counted, listing


def table(
    splitter: Splitter,
    path: str,
    target: str | Sequence[str],
    test_path: str | None = None,
    purpose: Purpose = Purpose(),
    label_separator: str | None = None,
    ignore: str | Sequence[str] | None = (),
    types: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = (),
    not_missing: str | Sequence[str] | None = (),
    split: str = AUTO,
    split_by: str | None = None,
    header: int | str = AUTO,
    encoding: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    sheet: str | None = None,
    image_root: str | None = None,
) -> Data:
    held_out = missing_splits(["test"] * bool(test_path))
    if splitter.kept:
        return read_again(splitter.kept, Path(path), test_path, held_out, image_root)
    reading = Reading(
        as_list(missing), encoding, decimal, dayfirst, sheet, header, as_list(not_missing), image_root=image_root
    )
    reader = Reader(read_file(Path(path), reading, Expected(as_list(target))).with_target(as_list(target)), reading)
    source, problems = reader.sheet, Problems()
    named: dict[str, list[str]] = {}
    for key, written in {"target": target, "ignore": ignore, "types": list(types or {}), "split_by": split_by}.items():
        for name in as_list(written):
            with problems.collect():
                named.setdefault(key, []).append(source.require(name, f"data.{key}"))
    problems.report()
    if not len(source.lines):
        raise Mistake(f"{source.name} has a header and no rows.")
    names, kinds = named["target"], dict(zip(named.get("types", []), (types or {}).values()))
    by = named.get("split_by", [None])[0]

    task = purpose.task or (CLASSIFICATION if kinds.get(names[0]) in LABELS and not names[1:] else None)
    field, target_column, y = targets.describe(reader, names, replace(purpose, task=task), label_separator)
    left_out = dict.fromkeys(named.get("ignore", []), "ignored")
    if by and split == "group" and by not in kinds:
        left_out[by] = "group"  # every held-out group is one that training never saw
    columns, values = read_features(reader, [name for name in source.columns if name not in names], kinds, left_out)

    kept = np.flatnonzero(has_target(y))
    if len(kept) < 3:
        raise Mistake(f"{source.name} has {counted(len(kept), 'row')} with a target, too few to train on.")
    if y.ndim > 1 and (y[kept] == y[kept[0]]).all():
        raise Mistake(f"the target '{names[0]}' has the one value {y[kept[0], 0]:g}, so there is nothing to learn.")
    found = {name: media.read(reader, name, IMAGE) for name, reason in left_out.items() if reason == IMAGE}
    if image_root and not found:
        raise Mistake(f"no column of {source.name} names images in data.image_root. Set data.types.COLUMN=image.")
    splitter = replace(splitter, folds=splitter.folds or 1) if found else splitter  # pixels are slow to learn from
    of_kept = values if len(kept) == len(y) else {name: column[kept] for name, column in values.items()}
    splitting = Splitting(
        reader, splitter, held_out, kept, y[kept], columns, of_kept, left_out, [each for each, _ in found.values()]
    )
    places, notes = splitting.split(split, by)
    rows, observations = {name: kept[index] for name, index in places.items()}, splitting.observations
    # New rows could part a group, and a split by time holds out nothing that an earlier one trained on.
    if splitting.is_random or (split == "group" and splitter.inherited and splitter.inherited.targets[0] == len(y)):
        rows, more = splitter.as_inherited(rows, y)
        notes += more
    del splitting, of_kept  # so that each column's memory is freed as it is fitted
    guessed = (column for column in columns if column.name not in kinds)
    left_out |= {column.name: ids.ID for column in guessed if ids.names_copies(column, observations)}

    inputs = Columns([], "")
    x = fit(
        inputs, [column for column in columns if column.name not in left_out], values, rows["train"], len(y), left_out
    )
    texts = [name for name, reason in left_out.items() if reason == ids.FREE_TEXT]
    judged = [name for name in texts if name not in kinds and (inputs.columns or found or texts[1:])]
    useful = media.telling(reader, judged, inputs, x, y, rows["train"], purpose.reads_text)
    useful += [name for name in texts if name not in judged]
    found |= {name: media.read(reader, name, TEXT) for name in (useful or texts * (not inputs.columns and not found))}
    found = {name: found[name] for name in source.columns if name in found}
    inputs.media = [{"name": name, "type": items.kind, "root": root} for name, (items, root) in found.items()]
    left_out = {name: reason for name, reason in left_out.items() if name not in found}
    if not inputs.columns and not found:
        raise Mistake(f"{source.name} has no column to learn from. {report.left_out(left_out)}")
    row_names = [name for name, reason in left_out.items() if reason == ids.ID]
    stored = asdict(replace(reading, header=AUTO, image_root=None)) | {  # another file may have others
        "target": target_column,
        "id": ids.best_id(source, row_names + [each["name"] for each in inputs.media if each["type"] == IMAGE]),
        "names": list(source.columns),
        "order": [name for name in source.columns if name not in names and name not in left_out],
        "notation": [source.separator, reader.decimal],
        "header_rows": source.header_rows,
    }
    own = Inputs(x, y, media={name: items for name, (items, _) in found.items()})
    data = with_test_file(source.name, Description("table", inputs, field, stored), own, test_path, rows)
    data.report = [
        *report.columns(inputs, x if len(kept) == len(y) else x[kept], own.media, left_out),
        *report.unused_text(left_out),
        *source.notes,
        *report.readings([reader.notes[name] for name in source.columns if name in reader.notes.keys() - left_out]),
        *report.dropped(reader, names[0], y),
        *notes,
        *data.report,
        *data.summary(listing(names, 6), not (task or label_separator) and reader.infer(names[0]) == "number"),
        *(report.repeated_ids(reader, row_names, observations) if split != "group" else ()),
        *report.suspicions(inputs, field, x, y, rows["train"]),
    ]
    return data


def read_again(
    kept: Kept, path: Path, test_path: str | None, held_out: tuple[str, ...], image_root: str | None
) -> Data:
    """A stored run's table. Nothing is inferred anew, so the run goes on meaning what it did."""
    description = copy.deepcopy(kept.description)
    own = encode.read(description, encode.own_table(description, path, image_root), labelled=True, own=True)
    assert own.y is not None
    data = with_test_file(path.name, description, own, test_path, kept.cut(len(own.y), held_out))
    about = report.columns(encode.columns_of(description), own.x[has_target(own.y)], own.media, {})

    def origin(split: str, rows: np.ndarray) -> Origin:
        """From the file again: a run that trains has no use for its text."""
        if split == "test" and test_path:
            return encode.encode(description, Path(test_path), labelled=True).origin(rows)
        return encode.own_table(description, path).sheet.origin(rows)

    return replace(
        data,
        origin=origin,
        report=[
            *about,
            "read and split as the run's data.json and splits.npz say",
            *data.summary(listing(description.target.names, 6), inferred=False),
        ],
    )


def with_test_file(name: str, description: Description, own: Inputs, test_path: str | None, rows: Rows) -> Data:
    given = {"train": own} | ({"test": encode.encode(description, Path(test_path), labelled=True)} if test_path else {})
    data = with_splits(name, description, {split: (each.x, np.asarray(each.y)) for split, each in given.items()}, rows)
    if digests := [items.digest for each in given.values() for items in each.media.values()]:
        data.fingerprint = fingerprint(data.fingerprint, digests)
    data.report = [f"{Path(test_path).name}: {note}" for note in given["test"].notes] if test_path else []
    return data.with_media({split: each.media for split, each in given.items()})


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def read_features(
    reader: Reader, names: list[str], kinds: dict[str, str], left_out: dict[str, str]
) -> tuple[list[Column], dict[str, np.ndarray]]:
    """The usable columns, and their values by input name. The others are added to `left_out`, with the reason."""

    def read(name: str) -> tuple[Column, dict[str, np.ndarray], str | None]:
        if kinds.get(name) in (TEXT, IMAGE):
            return Column(name, EMPTY), {}, IMAGE if kinds[name] == IMAGE else ids.FREE_TEXT
        column, guessed, found = Column(name, kinds.get(name) or reader.infer(name)), name not in kinds, {}
        if column.type not in (EMPTY, *LABELS):
            found = reader.values(column, name, learn=True)
        verdict = EMPTY if column.type == EMPTY else None
        if guessed and column.type == "category":
            verdict = ids.of_text(name, reader.cells[name])
        elif guessed and column.type == "number":
            verdict = ids.of_numbers(name, found[name], ids.is_saved_index(reader.sheet, name))
        if guessed and verdict in (ids.ID, ids.FREE_TEXT, ids.CATEGORY):
            verdict = IMAGE if media.has_images(reader, name, verdict != ids.CATEGORY) else verdict
        if verdict == ids.CATEGORY or (column.type in LABELS and not verdict):
            column, codes, _ = reader.label_column(name, boolean=column.type == "boolean")
            return column, {name: codes}, None
        return column, found, verdict

    results = side_by_side(read, [name for name in names if name not in left_out])
    if all(reason in (ids.ID, EMPTY) for *_, reason in results):  # x = 1, 2, 3 is a fair input when it is the only one
        results = [(column, found, None if found else reason) for column, found, reason in results]
    left_out |= {column.name: reason for column, _, reason in results if reason}
    kept = [(column, found) for column, found, reason in results if not reason]
    return [column for column, _ in kept], {name: values for _, found in kept for name, values in found.items()}
