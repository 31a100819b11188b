"""What the user should know about a table before trusting a score from it."""

import re
import shlex
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from trainkit.data.dataset import has_target
from trainkit.data.fields import Columns, Target
from trainkit.data.media.items import Media
from trainkit.data.tables import ids
from trainkit.data.tables.cells import GAP_SPELLINGS
from trainkit.data.tables.columns import LABELS, Column, Reader
from trainkit.errors import counted, listing

SAMPLE_ROWS, MOST_INPUTS = 5000, 300  # looked at for suspicious columns
PLURALS = {"number": "numbers", "category": "categories", "boolean": "booleans", "date": "dates", "time": "times"}
PLURALS |= {"text": "texts", "image": "images"}


def left_out(reasons: dict[str, str]) -> str:
    return "left out: " + listing(f"{name} ({reason})" for name, reason in reasons.items()) if reasons else ""


def unused_text(reasons: dict[str, str]) -> list[str]:
    names = [name for name, reason in reasons.items() if reason == ids.FREE_TEXT]
    setting = names and shlex.quote(f"data.types.{names[0]}=text")
    return [f"note: {listing(names, 3)} added nothing in a quick trial. To use one anyway, set {setting}"] * bool(names)


def readings(notes: list[str]) -> list[str]:
    return notes if len(notes) <= 5 else [*notes[:4], f"and likewise in {len(notes) - 4:,} more columns"]


def dropped(reader: Reader, target: str, y: np.ndarray) -> list[str]:
    rows = np.flatnonzero(~has_target(y))
    if not len(rows):
        return []
    line = f"dropped {counted(len(rows), 'row')} with no target"
    cells = reader.sheet.columns[target].take(rows[:SAMPLE_ROWS]).to_pylist() if y.ndim == 1 else []
    codes = {cell.strip() for cell in cells if isinstance(cell, str)} & set(GAP_SPELLINGS[1:])
    if code := min(codes - set(reader.reading.missing), default=None):
        line += f". If {code} is a class, set 'data.not_missing=[{code}]'"
    return [line]


def repeated_ids(reader: Reader, names: list[str], observations: int) -> list[str]:
    """An id with several rows names a customer or a patient, say, whose rows a random split puts on both sides."""
    for name in (name for name in names if ids.ID_NAME.search(name) and not ids.is_saved_index(reader.sheet, name)):
        column = reader.sheet.columns[name]
        if (distinct := pc.count_distinct(column).as_py()) < 0.8 * min(observations, len(column) - column.null_count):
            setting = shlex.join(["data.split=group", f"data.split_by={name}"])
            return [f"note: {name} repeats its {distinct:,} values. To score on unseen ones alone, set {setting}"]
    return []


def _owners(inputs: Columns) -> list[Column]:
    """The column behind each raw input."""
    return [column for stored in inputs.columns for column in [Column(**stored)] for _ in column.inputs]


def columns(inputs: Columns, x: np.ndarray, media: Media, reasons: dict[str, str]) -> list[str]:
    every = [*inputs.columns, *inputs.media]
    kinds = Counter(column["type"] for column in every)
    lines = [f"{len(x):,} rows, {counted(kinds.total(), 'feature')}"]
    for kind in (kind for kind in PLURALS if kinds[kind]):
        names = listing((column["name"] for column in every if column["type"] == kind), 8)
        lines.append(f"{kinds[kind]:,} {PLURALS[kind] if kinds[kind] > 1 else kind}: {names}")
    gaps, empty = {}, np.isnan(x).sum(0)
    for index, column in enumerate(_owners(inputs)):
        count = np.sum(x[:, index] == column.levels.index("")) if "" in column.levels else empty[index]
        if count:
            gaps[column.name] = count
    gaps |= {name: count for name, items in media.items() if (count := sum(value is None for value in items.values))}
    if gaps:
        lines.append("gaps: " + listing((f"{name} {count:,}" for name, count in gaps.items()), 6))
    return lines + [left_out(reasons)] * bool(reasons)


def suspicions(inputs: Columns, target: Target, x: np.ndarray, y: np.ndarray, train: np.ndarray) -> list[str]:
    """Likely codes for missing values, and columns that give the target away. What to do is the user's decision."""
    rows = np.random.default_rng(0).permutation(train)[:SAMPLE_ROWS]
    x, y, owners = x[rows, :MOST_INPUTS].astype(np.float64), y[rows], _owners(inputs)[:MOST_INPUTS]
    numbers = {column.name: values for column, values in zip(owners, x.T) if column.type == "number"}
    codes: dict[float, list[str]] = {}
    for name, values in (numbers | ({} if target.classes else dict(zip(target.names, y.T)))).items():
        if (code := _missing_code(values[~np.isnan(values)])) is not None:
            codes.setdefault(code, []).append(name)
    lines = [
        f"note: {code:g} looks like a code for missing in {listing(names, 3)}. If it is, set 'data.missing=[{code:g}]'"
        for code, names in codes.items()
    ]
    leaks = [column.name for column, values in zip(owners, x.T) if len(y) >= 40 and _gives_away(column, values, y)]
    if not leaks and not target.classes and len(y) > 5 * len(numbers) > 0:
        leaks = _adds_up(numbers, y[:, 0])
    if leaks := list(dict.fromkeys(leaks)):
        verb = "gives" if len(leaks) == 1 else "give"
        lines.append(f"note: {listing(leaks, 6)} {verb} the target away. Unless known before it is, use data.ignore")
    return lines


def _missing_code(values: np.ndarray) -> float | None:
    """An extreme such as -200 or 9999 that comes up again and again, well apart from all else."""
    for code in (values.min(), values.max()) if len(values) else ():
        rest = values[values != code]
        if len(values) - len(rest) < 3 or len(np.unique(rest)) <= 5 or not re.fullmatch(r"-\d+|99+", f"{code:g}"):
            continue
        low, high = np.quantile(rest, [0.1, 0.9])
        if np.abs(rest - code).min() > high - low or (code < -1 and rest.min() >= 0):
            return float(code)
    return None


def _gives_away(column: Column, values: np.ndarray, y: np.ndarray) -> bool:
    """Whether half of the rows tell the other half's targets almost exactly, from this column alone."""
    values, half = np.nan_to_num(values, nan=-1e38), len(y) // 2
    order = np.argsort(values[:half])
    known, asked = values[:half][order], values[half:]
    after = np.clip(np.searchsorted(known, asked), 1, half - 1)
    nearest = np.where(asked - known[after - 1] < known[after] - asked, after - 1, after)
    guess, truth = y[:half][order][nearest], y[half:]
    if y.ndim == 1:
        return bool(np.mean(guess != truth) < 0.03 * (1 - np.bincount(truth).max() / len(truth)))
    tolerance = 0.002 if column.type in LABELS else 0.005
    return bool((np.mean((guess - truth) ** 2, 0) < tolerance * truth.var(0)).any())


def _adds_up(numbers: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """The columns of which the target is an exact weighted sum, as a total is of its parts."""
    x = np.nan_to_num(np.stack([*numbers.values()], 1))
    x, y = (x - x.mean(0)) / np.maximum(x.std(0), 1e-30), (y - y.mean()) / max(y.std(), 1e-30)
    weights = np.linalg.lstsq(x, y)[0]
    exact = np.mean((x @ weights - y) ** 2) < 1e-5
    return [name for name, weight in zip(numbers, weights) if exact and abs(weight) > 0.01]
