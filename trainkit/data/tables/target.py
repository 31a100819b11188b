"""A table's target: which field it is, and its values. A row without one has the class -1, or NaN."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from trainkit.data.fields import Classes, Labels, Quantity, Target
from trainkit.data.tables.cells import is_whole
from trainkit.data.tables.columns import EMPTY, Column, Reader
from trainkit.data.tables.labels import label_key
from trainkit.data.tables.sheet import tidy
from trainkit.data.targets import CLASSIFICATION, FEW, MULTILABEL, REGRESSION, Purpose
from trainkit.errors import Mistake, listing

MAX_CLASSES = 10_000
SEPARATORS = ",;|"
FLAGS = ["", "false", "true"]


def describe(
    reader: Reader, names: list[str], purpose: Purpose, separator: str | None
) -> tuple[Target, dict[str, Any] | None, np.ndarray]:
    """The field; for classes, how their column is read; and the values."""
    name, kind, task = names[0], reader.infer(names[0]), purpose.task or (separator and MULTILABEL)
    for empty in (each for each in names if reader.infer(each) == EMPTY):
        raise Mistake(f"the target column '{empty}' of {reader.sheet.name} is empty.")
    if separator and (task != MULTILABEL or names[1:]):
        raise Mistake("data.label_separator is for one column of joined labels, with data.task=multilabel.")
    if names[1:] and task == CLASSIFICATION:
        raise Mistake(
            "data.target names several columns. For columns of 0 and 1, set data.task=multilabel; "
            "otherwise give one column of classes."
        )
    target: Target
    if task == MULTILABEL and not names[1:] and (separator or not _is_flag(reader, name)):
        target = _joined(reader, name, separator)
    elif task == MULTILABEL or (
        names[1:] and not task and purpose.loss_suits != REGRESSION and all(_is_flag(reader, n) for n in names)
    ):
        target = Labels(names, names)
    elif names[1:] or task == REGRESSION or (not task and kind == "number" and _is_quantity(reader.numbers(name))):
        target = Quantity(names, shape=[len(names)])
    elif not task and kind in ("date", "time"):
        raise Mistake(f"the target '{name}' holds {kind}s. Turn it into a number, such as days from some start.")
    else:
        return _classes(reader, name)
    return target, None, read(reader, names, target, None)


def read(reader: Reader, names: list[str], target: Target, column: dict[str, Any] | None) -> np.ndarray:
    if isinstance(target, Labels):
        if target.separator:
            return _read_joined(reader, names[0], target.separator, target.classes)
        return np.stack([_read_flag(reader, name) for name in names], 1)
    if column is None:
        return np.stack([reader.numbers(name) for name in names], 1)
    stored = Column(**column)
    stored.levels = ["", *stored.levels]
    codes = reader.codes(stored, names[0])
    _refuse_unknown(reader, names[0], codes < 0, f"is not one of the classes ({listing(target.classes)})")
    return codes - 1


def _is_quantity(values: np.ndarray) -> bool:
    return not is_whole(values) or len(np.unique(values[~np.isnan(values)])) > FEW


def _classes(reader: Reader, name: str) -> tuple[Target, dict[str, Any], np.ndarray]:
    column, codes, spellings = reader.label_column(name)
    classes, column.levels = spellings[1:], column.levels[1:]  # without the level for missing cells
    if len(classes) < 2:
        raise Mistake(f"the target '{name}' has the one value '{classes[0]}', so there is nothing to learn.")
    if len(classes) > min(MAX_CLASSES, max(FEW, len(codes) / 2)):
        raise Mistake(
            f"the target '{name}' has {len(classes):,} classes in {len(codes):,} rows; at most {MAX_CLASSES:,}, and "
            "half as many as rows, are allowed. Is it the right column? For a quantity, set data.task=regression; "
            "for several labels in a cell, data.task=multilabel."
        )
    joined = [mark for mark in SEPARATORS if sum(mark in label for label in classes) > len(classes) / 2]
    parts = {tidy(part) for label in classes for part in label.split(joined[0])} if joined else set()
    if parts & set(classes) and reader.infer(name) != "number":
        reader.notes[name] = (
            f"note: each combination in {name} is a class. For its {len(parts):,} labels, set data.task=multilabel"
        )
    return Classes([name], classes), asdict(column), codes - 1


def _is_flag(reader: Reader, name: str) -> bool:
    few = len(set(reader.cells[name].sample.to_pylist())) <= FEW
    return few and bool((_flags(reader, name) >= 0).all())


def _flags(reader: Reader, name: str) -> np.ndarray:
    return reader.codes(Column(name, "boolean", levels=FLAGS, aliases={"x": "true"}), name)


def _read_flag(reader: Reader, name: str) -> np.ndarray:
    codes = _flags(reader, name)
    _refuse_unknown(reader, name, codes < 0, f"in column '{name}' is neither 0 nor 1")
    # Where only the labels that apply are marked, an empty cell is a no.
    return np.array([np.nan if (codes == 1).any() else 0, 0, 1], np.float32)[codes]


def _key(label: str) -> str:
    return label_key(label, "category", exact=False)


def _parts(text: str, separator: str) -> list[str]:
    """Also from a Python list, as pandas writes one."""
    listed = text.startswith("[") and text.endswith("]")
    parts = (tidy(part) for part in (text[1:-1] if listed else text).split(separator))
    return list(filter(None, (part.strip("'\"") if listed else part for part in parts)))


def _joined(reader: Reader, name: str, separator: str | None) -> Labels:
    texts = reader.cells[name].distinct()[1].to_pylist()
    if not separator:
        found = [mark for mark in SEPARATORS if any(mark in text for text in texts)]
        if len(found) != 1:
            raise Mistake(f"what separates the labels in '{name}'? Set it, as in 'data.label_separator=;'.")
        separator = found[0]
    spellings = Counter(part for text in texts for part in _parts(text, separator))
    usual = {_key(spelling): spelling for spelling in sorted(spellings, key=lambda s: (spellings[s], s))}
    if not 2 <= len(usual) <= MAX_CLASSES:
        raise Mistake(f"the target '{name}' has {len(usual):,} labels, and from 2 to {MAX_CLASSES:,} are needed.")
    return Labels([name], [usual[key] for key in sorted(usual)], separator)


def _read_joined(reader: Reader, name: str, separator: str, classes: list[str]) -> np.ndarray:
    codes, texts = reader.cells[name].distinct()
    index = {_key(label): number for number, label in enumerate(classes)}
    hot = np.zeros((len(texts) + 1, len(classes) + 1), np.float32)  # a last row for empty cells, a column for strangers
    for row, text in enumerate(texts.to_pylist()):
        hot[row, [index.get(_key(part), -1) for part in _parts(text, separator)]] = 1
    _refuse_unknown(reader, name, hot[codes, -1] > 0, f"has a part that is not one of the labels ({listing(classes)})")
    return hot[codes, :-1]


def _refuse_unknown(reader: Reader, name: str, wrong: np.ndarray, why: str) -> None:
    if len(rows := np.flatnonzero(wrong)):
        label = str(reader.sheet.columns[name][int(rows[0])]).strip()
        raise Mistake(
            f"{reader.sheet.where(rows[0])}: the label '{label}' {why}. "
            f"Rename it, or remove such rows ({len(rows):,} in all)."
        )
