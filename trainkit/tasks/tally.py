"""The running sums of a split's scores. Their size does not grow with rows times classes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit import devices
from trainkit.data.batches import Batch
from trainkit.data.seeds import derive, seed_globals
from trainkit.errors import Mistake

OWN = "metrics/"  # keeps a user's metric apart from the built-in one that it replaces


class Tally:
    def __init__(
        self, metrics: Mapping[str, Any], device: torch.device, monitored: str, in_full: bool, seeds: bool
    ) -> None:
        """`metrics` are the user's: torchmetrics objects, or functions. Unless `in_full`, the loss is enough."""
        self.metrics, self.device, self.monitored, self.in_full = metrics, device, monitored, in_full
        self.ratios: dict[str, Any] = {}  # each a sum and its weight
        self.sums: dict[str, Any] = {}  # tensors on the CPU, or lists of them
        self.batches, self.seeds = 0, seeds
        self.tunes = False  # whether these rows choose the threshold
        for metric in filter(keeps_state, metrics.values()):
            metric.to(device).reset()

    def begin(self, batch: Batch) -> bool:
        """Whether there is anything to score. A model that draws random numbers gets the same ones each time."""
        self.batches += 1
        if self.seeds:
            seed_globals(seed := derive(-1, self.batches))
            devices.seed(self.device, seed)
        return batch.rows > 0

    def add_mean(self, name: str, total: Any, weight: Any) -> None:
        before = self.ratios.get(name, (0.0, 0.0))
        self.ratios[name] = before[0] + float(total), before[1] + float(weight)

    def add(self, name: str, value: Any) -> None:
        value = value.cpu() if isinstance(value, Tensor) else value
        if name in self.sums:
            self.sums[name] += value
        else:
            self.sums[name] = value

    def add_loss(self, loss: Any, rows: int, summed: bool) -> None:
        weight = rows if loss.weight is None else float(loss.weight)
        for name, value in {"loss": loss.value, **loss.parts}.items():
            self.add_mean(name, *((value, 0) if summed else (float(value) * (weight or 1), weight)))

    def add_own(self, name: str, output: Any, y: Any, rows: int) -> None:
        if keeps_state(metric := self.metrics[name]):
            metric.update(output, y)
        else:  # one value for the batch, or one for each row
            self.add_mean(OWN + name, float(torch.as_tensor(metric(output, y)).float().mean()) * rows, rows)

    def merge(self, ranks: devices.Ranks) -> None:
        if ranks.world > 1:
            found, self.ratios, self.sums = ranks.gather((self.ratios, self.sums)), {}, {}
            for ratios, sums in found:
                for name, ratio in ratios.items():
                    self.add_mean(name, *ratio)
                for name, value in sums.items():
                    self.add(name, value)

    def means(self) -> dict[str, float]:
        return {name: total / (weight or 1) for name, (total, weight) in self.ratios.items() if OWN not in name}

    def own(self, ranks: devices.Ranks) -> dict[str, float]:
        found = {}
        for name, metric in self.metrics.items():
            if keeps_state(metric):
                metric.distributed_available_fn = lambda: ranks.world > 1
                value = metric.compute()
                if not isinstance(value, Tensor | float) or math.prod(getattr(value, "shape", ())) != 1:
                    raise Mistake(f"metrics.{name} must give one number. Have it average, as with average: macro.")
                found[name] = float(value)
            else:
                total, rows = self.ratios[OWN + name]
                found[name] = total / rows
        return found


def keeps_state(metric: Any) -> bool:
    """Whether it is a torchmetrics Metric. Importing that would double `evaluate`'s time."""
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))


def is_binary(metric: Any) -> bool:
    return type(metric).__name__.startswith("Binary")
