"""A table's scaling and vocabularies, from its training rows alone."""

from dataclasses import asdict, replace

import numpy as np

from trainkit.data.fields import Columns
from trainkit.data.fields.columns import FIT_ROWS, MOST_ONE_HOT, QUANTILES, soft_clip
from trainkit.data.fields.scaling import needs_double
from trainkit.data.tables.columns import LABELS, Column, by_rows
from trainkit.data.tables.labels import find_levels, label_key


def fit(
    inputs: Columns,
    columns: list[Column],
    values: dict[str, np.ndarray],
    train: np.ndarray,
    rows: int,
    left_out: dict[str, str],
) -> np.ndarray:
    """Fills in `inputs` from the `train` rows, and returns every row in its raw form."""
    raw: list[np.ndarray] = []
    for column in sorted(columns, key=lambda column: column.type in LABELS):
        if column.type in LABELS:
            codes = values.pop(column.name)
            counts = np.bincount(codes[train], minlength=len(column.levels))
            seen = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            seen[:MOST_ONE_HOT].sort()
            varying = [column.name] * (len(seen) > 1)
            if varying:
                labels, column = column.levels, replace(column, levels=[column.levels[index] for index in seen])
                if "NA" in column.kept and "" not in column.levels:  # pandas turns it into a gap
                    column.aliases = {"": label_key("NA", column.type, column.exact)}
                raw.append(np.array(find_levels(labels, column.levels, column.aliases))[codes])
                inputs.levels.append(min(len(seen), MOST_ONE_HOT))
        else:
            varying = [name for name in column.inputs if fit_numbers(inputs, values[name], train)]
            raw += [values.pop(name) for name in varying]
            column = replace(column, parts=[part for part in column.parts if f"{column.name}.{part}" in varying])
        if varying:
            inputs.columns.append(asdict(column))
        else:
            left_out[column.name] = "constant"
    inputs.raw_shape = [len(raw)]
    inputs.raw_dtype = "float64" if needs_double(inputs.center, inputs.scale) else "float32"
    return by_rows(raw, inputs.raw_dtype, rows)


def fit_numbers(inputs: Columns, values: np.ndarray, train: np.ndarray) -> bool:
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
        inputs.gaps.append(len(inputs.center))
    inputs.center.append(float(middle))
    inputs.scale.append(scale)
    # Of the distinct values: in a column that is mostly 0, the thresholds belong among the rest.
    quantiles = np.quantile(np.unique(sample), np.linspace(0, 1, QUANTILES))
    inputs.quantiles.append(soft_clip(np.clip((quantiles - middle) / scale, -1e6, 1e6)).round(5).tolist())
    return True
