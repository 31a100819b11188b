"""Optimizers, as torch defines them, on its own state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.values import Value

Group = Mapping[str, Any]  # one of an optimizer's param_groups


@dataclass(frozen=True)
class Rule:
    """Its fields are constants of its code. What a schedule may change is in its `settings`."""

    maximize: bool

    FACTORS: ClassVar[int]
    COUNTS: ClassVar[bool] = False  # whether torch's state holds a `step`

    @classmethod
    def of(cls, group: Group) -> "Rule":
        raise NotImplementedError

    @property
    def moments(self) -> list[str]:
        """Their names in torch's state. They start as zeros."""
        raise NotImplementedError

    def settings(self, group: Group) -> tuple[float, ...]:
        """The rate comes first."""
        raise NotImplementedError

    def factors(self, count: Value, *settings: Any) -> Sequence[Value]:
        """All that is the same for each weight in the `count`th step, from scalars in float64."""
        raise NotImplementedError

    def update(self, weight: Value, gradient: Value, moments: list[Value], *factors: Any) -> Sequence[Value]:
        """The new weight, and then the new moments."""
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(Rule):
    amsgrad: bool
    decoupled: bool  # as in AdamW

    FACTORS, COUNTS = 6, True

    @classmethod
    def of(cls, group: Group) -> "Adam":
        return cls(*(bool(group[key]) for key in ("maximize", "amsgrad", "decoupled_weight_decay")))

    @property
    def moments(self) -> list[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + self.amsgrad]

    def settings(self, group: Group) -> tuple[float, ...]:
        return group["lr"], *group["betas"], group["eps"], group["weight_decay"]

    def factors(self, count: Value, *settings: Any) -> Sequence[Value]:
        rate, first, second, eps, decay = settings
        root = maths.sqrt(1 - second.intrinsic("pow", count))
        size, decay = rate * root / (1 - first.intrinsic("pow", count)), 1 - rate * decay if self.decoupled else decay
        return size, 1 - first, second, 1 - second, eps * root, decay

    def update(self, weight: Value, gradient: Value, moments: list[Value], *factors: Any) -> Sequence[Value]:
        size, into_mean, second, into_square, eps, decay = factors
        weight, gradient = (weight * decay, gradient) if self.decoupled else (weight, gradient + weight * decay)
        mean = moments[0] + (gradient - moments[0]) * into_mean
        square = moments[1] * second + gradient * gradient * into_square
        new = [mean, square, *[square.at_least(largest) for largest in moments[2:]]]
        return weight - size * (mean / (maths.sqrt(new[-1]) + eps)), *new


@dataclass(frozen=True)
class SGD(Rule):
    """With no dampening, so that a velocity of zeros is as good as none."""

    momentum: bool
    nesterov: bool

    FACTORS = 3

    @classmethod
    def of(cls, group: Group) -> "SGD":
        return cls(*(bool(group[key]) for key in ("maximize", "momentum", "nesterov")))

    @property
    def moments(self) -> list[str]:
        return ["momentum_buffer"] * self.momentum

    def settings(self, group: Group) -> tuple[float, ...]:
        return group["lr"], group["momentum"], group["weight_decay"]

    def factors(self, count: Value, *settings: Any) -> Sequence[Value]:
        return settings

    def update(self, weight: Value, gradient: Value, moments: list[Value], *factors: Any) -> Sequence[Value]:
        rate, momentum, decay = factors
        gradient = gradient + weight * decay
        new = [velocity * momentum + gradient for velocity in moments]
        direction = gradient + new[0] * momentum if self.nesterov else new[0] if new else gradient
        return weight - rate * direction, *new
