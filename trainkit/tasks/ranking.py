"""Scores of yes-or-no answers that follow from the order of their probabilities, and the best threshold for one.

In NumPy, which sorts ten times as fast as torch does, and is as much quicker on single numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

USUAL = 0.5  # threshold
Score = Callable[[Any], Any]  # of a threshold, or of an array of them


class Ranking:
    """An answer is yes if its probability is above the threshold."""

    def __init__(self, probabilities: np.ndarray, true: np.ndarray) -> None:
        self.yes, self.no = np.sort(probabilities[true]), np.sort(probabilities[~true])

    def counts(self, threshold: Any) -> tuple[Any, Any, Any, Any]:
        """Hits, false alarms, misses and right refusals."""
        misses, refusals = self.yes.searchsorted(threshold, "right"), self.no.searchsorted(threshold, "right")
        return len(self.yes) - misses, len(self.no) - refusals, misses, refusals

    def accuracy(self, threshold: Any) -> Any:
        hits, _, _, refusals = self.counts(threshold)
        return _share(hits + refusals, len(self.yes) + len(self.no))

    def precision(self, threshold: Any) -> Any:
        hits, alarms, *_ = self.counts(threshold)
        return _share(hits, hits + alarms)

    def recall(self, threshold: Any) -> Any:
        return _share(self.counts(threshold)[0], len(self.yes))

    def f1(self, threshold: Any) -> Any:
        hits, alarms, misses, _ = self.counts(threshold)
        return _share(2 * hits, 2 * hits + alarms + misses)

    def macro_f1(self, threshold: Any) -> Any:
        """Over the answers that are true somewhere or are given."""
        hits, alarms, misses, refusals = self.counts(threshold)
        of_yes, of_no = 2 * hits + alarms + misses, 2 * refusals + alarms + misses
        return _share(_share(2 * hits, of_yes) + _share(2 * refusals, of_no), np.sign(of_yes) + np.sign(of_no))

    def auroc(self) -> float:
        """How often a positive row outranks a negative one."""
        if not len(self.no) or not len(self.yes):
            return 0.5
        below = self.no.searchsorted(self.yes, "left") + self.no.searchsorted(self.yes, "right")
        return float(below.mean() / 2 / len(self.no))

    def average_precision(self) -> float:
        """The mean, over the positive rows, of the precision when each is just taken in."""
        hits, alarms = (len(each) - each.searchsorted(self.yes) for each in (self.yes, self.no))
        return float((hits / (hits + alarms)).mean()) if len(self.yes) else 0.0

    def best(self, score: Score) -> float:
        """Halfway between two probabilities. Of equally good thresholds, it is the nearest to the usual one."""
        values = np.unique(np.concatenate([[0.0, 1.0], self.yes, self.no]))
        thresholds = np.append((values[1:] + values[:-1]) / 2, USUAL)
        best = thresholds[(scores := score(thresholds)) == scores.max()]
        return float(best[np.abs(best - USUAL).argmin()])


def all_right(probabilities: np.ndarray, true: np.ndarray) -> Score:
    """The share of rows with every label right. Each row is right along one stretch of thresholds."""
    starts = np.where(true, -1, probabilities).max(1)
    starts, stops = np.sort(starts), np.sort(np.maximum(np.where(true, probabilities, 2).min(1), starts))
    return lambda at: (starts.searchsorted(at, "right") - stops.searchsorted(at, "right")) / len(true)


def _share(part: Any, whole: Any) -> Any:
    return part / (whole + (whole == 0))
