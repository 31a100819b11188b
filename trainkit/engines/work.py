from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from trainkit.data.batches import Batches
from trainkit.devices import Ranks
from trainkit.tasks import Task


@dataclass(frozen=True)
class Work:
    """All that an engine, and the choice of its speed-ups, go by."""

    task: Task
    make_optimizer: Callable[..., Optimizer]  # a partial of its class
    batches: Batches
    validates: bool = False
    epochs: int = 1
    seed: int = 0
    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    ema: float | None = None
    fast: bool = True
    compile: bool = False
    cores: int = 1  # that it may use
    step_by_step: bool = False  # whether each chunk must be one step
    processes: int = 1
    ranks: Ranks = field(default_factory=Ranks)
    callbacks: bool = False  # whether the user has any
    sees_loss: bool = False  # whether one of them is given the loss with its graph
    undisturbed: bool = False  # whether neither a callback nor a Dataset runs within an epoch
    speed: dict[str, Any] = field(default_factory=dict)  # the speed-ups that were chosen

    @property
    def rows(self) -> int:
        return len(self.batches.split)

    @property
    def batch_size(self) -> int:
        return self.task.terms.batch_size

    @property
    def own_code(self) -> bool:
        return self.task.terms.own_code
