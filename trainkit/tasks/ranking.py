"""Scores of yes-or-no answers that follow from the order of their probabilities, and the best threshold for one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

USUAL = 0.5  # threshold


class Ranking:
    """An answer is yes if its probability is above the threshold. Methods take a tensor of thresholds."""

    def __init__(self, probabilities: Tensor, true: Tensor) -> None:
        # NumPy sorts ten times as fast as torch does.
        self.yes, self.no = (probabilities[rows].double().numpy() for rows in (true, ~true))
        self.yes.sort()
        self.no.sort()

    def counts(self, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Hits, false alarms, misses and right refusals."""
        misses, refusals = (_not_above(each, thresholds) for each in (self.yes, self.no))
        return len(self.yes) - misses, len(self.no) - refusals, misses, refusals

    def accuracy(self, thresholds: Tensor) -> Tensor:
        hits, _, _, refusals = self.counts(thresholds)
        return (hits + refusals) / (len(self.yes) + len(self.no))

    def precision(self, thresholds: Tensor) -> Tensor:
        hits, alarms, *_ = self.counts(thresholds)
        return hits / (hits + alarms).clamp(min=1)

    def recall(self, thresholds: Tensor) -> Tensor:
        return self.counts(thresholds)[0] / max(len(self.yes), 1)

    def f1(self, thresholds: Tensor) -> Tensor:
        hits, alarms, misses, _ = self.counts(thresholds)
        return 2 * hits / (2 * hits + alarms + misses).clamp(min=1)

    def macro_f1(self, thresholds: Tensor) -> Tensor:
        """Over the answers that are right somewhere or are given."""
        hits, alarms, misses, refusals = self.counts(thresholds)
        right = 2 * torch.stack([hits, refusals])
        return (right / (right + alarms + misses)).nanmean(0)

    def auroc(self) -> float:
        """How often a positive row outranks a negative one."""
        if not len(self.no) or not len(self.yes):
            return 0.5
        return float(sum(self.no.searchsorted(self.yes, side).mean() for side in ("left", "right")) / 2 / len(self.no))

    def average_precision(self) -> float:
        """The mean, over the positive rows, of the precision when each is just taken in."""
        hits, alarms = (len(each) - each.searchsorted(self.yes) for each in (self.yes, self.no))
        return float((hits / (hits + alarms)).mean()) if len(self.yes) else 0.0

    def best(self, score: Callable[[Tensor], Tensor]) -> float:
        """Halfway between two probabilities. Of equally good thresholds, it is the nearest to the usual one."""
        values = torch.cat([torch.tensor([0.0, 1.0]), *map(torch.from_numpy, (self.yes, self.no))]).unique()
        thresholds = torch.cat([values.new_tensor([USUAL]), (values[1:] + values[:-1]) / 2])
        scores = score(thresholds)
        return float(thresholds[(thresholds - USUAL).abs().masked_fill(scores < scores.max(), 1).argmin()])


def all_right(probabilities: Tensor, true: Tensor) -> Callable[[Tensor], Tensor]:
    """The share of rows with every label right, by threshold. Each row is right along one stretch of them."""
    starts = probabilities.masked_fill(true, -1).amax(1).double()
    stops = probabilities.masked_fill(~true, 2).amin(1).double().maximum(starts)
    edges = [each.sort().values.numpy() for each in (starts, stops)]
    return lambda thresholds: (_not_above(edges[0], thresholds) - _not_above(edges[1], thresholds)) / len(true)


def _not_above(ordered: np.ndarray, thresholds: Tensor) -> Tensor:
    return torch.as_tensor(ordered.searchsorted(thresholds.numpy(), "right")).double()
