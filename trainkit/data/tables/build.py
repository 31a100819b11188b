"""From a table to a data set: choose the columns, split the rows, fit on the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from trainkit.data import summary
from trainkit.data.assemble import with_splits
from trainkit.data.dataset import Data
from trainkit.data.description import FEW, MAX_CLASSES, REGRESSION, Description
from trainkit.data.preprocess import needs_double, soft_clip
from trainkit.data.splits import Splitter, twins
from trainkit.data.tables import report
from trainkit.data.tables.columns import EMPTY, ID, LABELS, Column, Reader, by_rows, is_id, is_whole, side_by_side
from trainkit.data.tables.encode import encode
from trainkit.data.tables.files import read_file
from trainkit.data.tables.sheet import Reading
from trainkit.errors import Mistake, Problems, counted

MOST_LEVELS = 200  # of one category column: rarer values count as unseen
FIT_ROWS = 50_000  # quartiles are taken from at most this many training rows
QUANTILES = 33


def table(
    splitter: Splitter,
    path: str,
    target: str | Sequence[str],
    test_path: str | None = None,
    task: str | None = None,
    ignore: str | Sequence[str] | None = (),
    types: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = (),
    split: str = "random",
    split_by: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    sheet: str | None = None,
) -> Data:
    reading = Reading(as_list(missing), encoding, decimal, dayfirst, sheet)
    reader = Reader(read_file(Path(path), reading, as_list(target)), reading)
    source, problems = reader.sheet, Problems()
    named: dict[str, list[str]] = {}
    for key, names in {"target": target, "ignore": ignore, "types": list(types or {}), "split_by": split_by}.items():
        for name in as_list(names):
            with problems.collect():
                named.setdefault(key, []).append(source.require(name, f"data.{key}"))
    problems.report()
    if not len(source.lines):
        raise Mistake(f"{source.name} has a header and no rows.")
    targets, kinds = named["target"], dict(zip(named.get("types", []), (types or {}).values()))
    by = named.get("split_by", [None])[0]

    target_column, classes, y = read_target(
        reader, targets, task or ("classification" if kinds.get(targets[0]) in LABELS else None)
    )
    left_out = dict.fromkeys(named.get("ignore", []), "ignored")
    if by and split == "group" and by not in kinds:
        left_out[by] = "group"  # every held-out group is one that training never saw
    columns, values = read_features(reader, [name for name in source.columns if name not in targets], kinds, left_out)

    labelled = (y >= 0) if classes else ~np.isnan(y).any(1)
    kept = np.flatnonzero(labelled)
    if len(kept) < len(y):
        y, values = y[kept], {name: column[kept] for name, column in values.items()}
    if len(kept) < 3:
        raise Mistake(f"{source.name} has {counted(len(kept), 'row')} with a target, too few to train on.")
    if not classes and (y == y[0]).all():
        raise Mistake(f"the target '{targets[0]}' has the one value {y[0, 0]:g}, so there is nothing to learn.")
    groups, notes = grouping(reader, split, by, columns, kept, [*values.values(), *y.reshape(len(y), -1).T])
    held_out = ("val",) if test_path else ("val", "test")
    rows = splitter.split(len(y), held_out, y if classes else None, groups, in_order=split == "time")

    description = Description("table", [], "", classes, targets)
    x = fit(description, columns, values, rows["train"], left_out)
    if not description.columns:
        raise Mistake(f"{source.name} has no column to learn from. {report.left_out(left_out)}")
    ids = [name for name, reason in left_out.items() if reason == ID]
    description.reading = asdict(reading) | {
        "target": target_column and asdict(target_column),
        "id": min(ids, key=lambda name: not report.is_key(reader, name), default=None),
        "order": [name for name in source.columns if name not in targets and name not in left_out],
        "habit": [source.separator, reader.decimal],
        "headless": None if source.headed else list(source.columns),
    }
    given = {"train": (x, y)}
    if test_path:
        test = encode(description, Path(test_path), labelled=True)
        assert test.y is not None
        given["test"] = test.x, test.y
        notes += [f"{Path(test_path).name}: {note}" for note in test.notes]
    data = with_splits(source.name, description, given, rows)
    dropped = [f"dropped {counted(len(labelled) - len(kept), 'row')} with no target"] * (len(kept) < len(labelled))
    data.report = [
        *report.columns(description, x, left_out),
        *source.notes,
        *dropped,
        *notes,
        *summary.of_target(data, ", ".join(targets), inferred=task is None and reader.infer(targets[0]) == "number"),
        *report.suspicions(description, x, y, rows["train"]),
    ]
    return data


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def read_target(reader: Reader, names: list[str], task: str | None) -> tuple[Column | None, list[str], np.ndarray]:
    """For classes: their column, their names, and each row's index or -1. Else (rows, targets), NaN if missing."""
    name, kind = names[0], reader.infer(names[0])
    if kind == EMPTY:
        raise Mistake(f"the target column '{name}' of {reader.sheet.name} is empty.")
    if len(names) > 1 and task == "classification":
        raise Mistake(
            "data.target names several columns, which works for quantities alone. Give one column of classes."
        )
    if len(names) > 1 or task == REGRESSION:
        return None, [], np.stack([reader.numbers(name) for name in names], 1)
    if task is None and kind == "number":
        values = reader.numbers(name)
        if not is_whole(values) or len(np.unique(values[~np.isnan(values)])) > FEW:
            return None, [], np.stack([values], 1)
    if task is None and kind in ("date", "time"):
        raise Mistake(f"the target '{name}' holds {kind}s. Turn it into a number, such as days from some start.")
    column, codes, spellings = reader.label_column(name)
    classes, column.levels = spellings[1:], column.levels[1:]  # without the level for missing cells
    if len(classes) < 2:
        raise Mistake(f"the target '{name}' has the one value '{classes[0]}', so there is nothing to learn.")
    if len(classes) > min(MAX_CLASSES, max(FEW, len(codes) / 2)):
        raise Mistake(
            f"the target '{name}' has {len(classes):,} classes in {len(codes):,} rows; at most {MAX_CLASSES:,}, and "
            "half as many as rows, are allowed. Is it the right column? For a quantity, set data.task=regression."
        )
    return column, classes, codes - 1


def read_features(
    reader: Reader, names: list[str], kinds: dict[str, str], left_out: dict[str, str]
) -> tuple[list[Column], dict[str, np.ndarray]]:
    """The usable columns, and their values by input name. The others are added to `left_out`, with the reason."""

    def read(name: str) -> tuple[Column, dict[str, np.ndarray], str | None]:
        column = Column(name, kinds.get(name) or reader.infer(name))
        guessed_category = column.type == "category" and name not in kinds
        if useless := EMPTY if column.type == EMPTY else guessed_category and reader.useless_text(name):
            return column, {}, useless
        if column.type in LABELS:
            column, codes, _ = reader.label_column(name, boolean=column.type == "boolean")
            return column, {name: codes}, None
        found = reader.values(column)
        column.parts = [key.rpartition(".")[2] for key in found if column.type == "date"]
        return column, found, ID if column.type == "number" and name not in kinds and is_id(name, found[name]) else None

    results = side_by_side(read, [name for name in names if name not in left_out])
    if all(reason for *_, reason in results):  # x = 1, 2, 3 is a fair input when it is the only one
        results = [(column, found, None if found else reason) for column, found, reason in results]
    left_out |= {column.name: reason for column, _, reason in results if reason}
    kept = [(column, found) for column, found, reason in results if not reason]
    return [column for column, _ in kept], {name: values for _, found in kept for name, values in found.items()}


def grouping(
    reader: Reader, split: str, by: str | None, columns: list[Column], kept: np.ndarray, values: list[np.ndarray]
) -> tuple[np.ndarray | None, list[str]]:
    """For each kept row, the group that must stay in one split; and what to tell the user."""
    dated = [column.name for column in columns if column.type == "date"]
    if split == "time" and not by and len(dated) == 1:
        by = dated[0]
    if (split == "random") != (by is None):
        advice = "Set data.split=time or data.split=group." if by else "Name it with data.split_by=COLUMN."
        raise Mistake(f"data.split={split} {'takes no' if by else 'needs a'} column to split by. {advice}")
    if by:
        if split == "group":
            groups = reader.label_column(by, limit=len(reader.sheet.lines))[1].astype(float)
            groups[groups == 0] = np.nan
        else:
            groups = reader.numbers(by) if reader.infer(by) == "number" else reader.seconds(Column(by, "date"), by)
        if len(gaps := kept[np.isnan(groups[kept])]):
            raise Mistake(
                f"{reader.sheet.where(gaps[0])}: column '{by}' is empty, so the row cannot be split by {split}."
            )
        return groups[kept], [f"split by {split}, on {by}"]

    return twins(values)


def fit(
    description: Description,
    columns: list[Column],
    values: dict[str, np.ndarray],
    train: np.ndarray,
    left_out: dict[str, str],
) -> np.ndarray:
    """Fills in the scaling and the vocabularies from the `train` rows alone, and returns every row in its raw form."""
    raw: list[np.ndarray] = []
    for column in sorted(columns, key=lambda column: column.type in LABELS):
        if column.type in LABELS:
            codes = values.pop(column.name)
            counts = np.bincount(codes[train], minlength=len(column.levels))
            seen = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_LEVELS, np.count_nonzero(counts))])
            varying = [column.name] * (len(seen) > 1)
            if varying:
                recode = np.full(len(column.levels), -1)
                recode[seen] = np.arange(len(seen))
                raw.append(recode[codes])
                column = replace(column, levels=[column.levels[index] for index in seen])
                description.levels.append(len(seen))
        else:
            varying = [name for name in column.inputs if fit_numbers(description, values[name], train)]
            raw += [values.pop(name) for name in varying]
            column = replace(column, parts=[part for part in column.parts if f"{column.name}.{part}" in varying])
        if varying:
            description.columns.append(asdict(column))
        else:
            left_out[column.name] = "constant"
    description.raw_shape = [len(raw)]
    description.raw_dtype = "float64" if needs_double(description.center, description.scale) else "float32"
    return by_rows(raw, description.raw_dtype)


def fit_numbers(description: Description, values: np.ndarray, train: np.ndarray) -> bool:
    """Adds one input's median and robust spread, unless it is constant. A gap is filled with that median."""
    has_gaps = bool(np.isnan(values)[train].any())
    sample = values[train[:: len(train) // FIT_ROWS + 1]]
    if not np.fmax.reduce(sample) > np.fmin.reduce(sample):  # only all of the rows can show that it is constant
        sample = values[train]
    sample = np.sort(sample[~np.isnan(sample)])
    if not len(sample) or (sample[0] == sample[-1] and not has_gaps):
        return False
    low, middle, high = np.quantile(sample, [0.25, 0.5, 0.75])
    scale = float(high - low or sample.std() or 1)
    if has_gaps:
        description.gaps.append(len(description.center))
    description.center.append(float(middle))
    description.scale.append(scale)
    # Of the distinct values: in a column that is mostly 0, the thresholds belong among the rest.
    quantiles = np.quantile(np.unique(sample), np.linspace(0, 1, QUANTILES))
    description.quantiles.append(soft_clip(np.clip((quantiles - middle) / scale, -1e6, 1e6)).round(5).tolist())
    return True
