"""Whether a table is a series: a random split of one tests a model on the neighbours of its training rows."""

import re
from collections.abc import Iterable
from itertools import chain

import numpy as np

ATTRIBUTE = re.compile(r"(?i)birth|born|(^|[^a-z])dob($|[^a-z])")  # sorted by it, people still are no series
FEWEST_DATES, FEWEST_STEPS = 10, 20
IN_ORDER = 0.9  # of the steps from one row to the next. Shuffled rows have a half.
RELATED = 0.25  # the correlation of neighbours' targets
FIRST_LOOK = 20_000  # rows


def relation(times: np.ndarray, y: np.ndarray, groupings: Iterable[np.ndarray]) -> float:
    """How closely neighbours' targets are related, if the rows follow `times` and that is clear. Else 0.

    They may follow it either way round; and overall, in stretches, or within the groups of one of `groupings`.
    """
    dated = ~np.isnan(times)
    if dated.mean() < IN_ORDER or len(np.unique(times[dated])) < FEWEST_DATES:
        return 0.0
    times, y = times[dated], y[dated]
    steps = np.sign(np.diff(times))
    stretches = np.cumsum(np.append(False, steps == (-1 if steps.sum() >= 0 else 1)))
    overall = _in_order(times, np.zeros(len(times), int))
    for groups in chain([stretches] * overall, (groups[dated] for groups in groupings)):
        follows = overall or (_in_order(times[:FIRST_LOOK], groups[:FIRST_LOOK]) and _in_order(times, groups))
        if follows and (found := _correlation(times, y, np.unique(groups, return_inverse=True)[1])):
            return found
    return 0.0


def _in_order(times: np.ndarray, groups: np.ndarray) -> bool:
    order = np.argsort(groups, kind="stable")
    steps = np.diff(times[order])[np.diff(groups[order]) == 0]
    later, earlier = int(np.sum(steps > 0)), int(np.sum(steps < 0))
    return later + earlier >= FEWEST_DATES - 1 and max(later, earlier) >= IN_ORDER * (later + earlier)


def _correlation(times: np.ndarray, y: np.ndarray, groups: np.ndarray) -> float:
    """Of each row's target with the next in its group, apart from the group's own level. 0 unless it is clear."""
    # Rows of one date are shuffled: a file may have them in order of the target.
    order = np.lexsort((np.random.default_rng(0).random(len(times)), times, groups))
    groups, y = groups[order], y[order]
    if y.ndim == 1:
        signals = (y == label for label in np.argsort(-np.bincount(y))[:10])
    else:  # ranks, so that a few huge values decide nothing
        signals = (np.searchsorted(np.sort(column), column) for column in y.T)
    pairs, together, spread = np.diff(groups) == 0, 0.0, 0.0
    for signal in signals:
        apart = signal - (np.bincount(groups, signal) / np.bincount(groups))[groups]
        together += float(apart[:-1][pairs] @ apart[1:][pairs])
        spread += float(apart[:-1][pairs] @ apart[:-1][pairs] + apart[1:][pairs] @ apart[1:][pairs]) / 2
    found = together / spread if spread > 1e-9 and pairs.sum() >= FEWEST_STEPS else 0.0
    return found if found > max(RELATED, 3.5 / max(pairs.sum(), 1) ** 0.5) else 0.0
