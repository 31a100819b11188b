"""Which of Lightning's own callbacks cannot run here, and what to use instead."""

import re
from collections.abc import Collection
from typing import Any

import pytorch_lightning as pl

from trainkit.errors import suggest

AVERAGING = "set ema=0.999, or another decay"
# Under any module. These change the run behind its config, have no part in training, or cannot be resumed.
NEVER = {
    "LearningRateFinder": "run `trainkit lr-find`, or sweep the rate",
    "BatchSizeFinder": "set batch_size, and accumulate if memory is short",
    "BasePredictionWriter": "run `trainkit predict`",
    "OnExceptionCheckpoint": "rely on last.ckpt, which is saved at each stop and after save_every seconds",
    "SpikeDetection": "set clip_norm; a loss that is not finite ends the run by itself",
    "ModelPruning": "prune run.model afterwards with torch.nn.utils.prune",
}
# Under trainkit's module, which steps the optimizer itself.
NOT_WITH_TASKS = {
    "WeightAveraging": AVERAGING,
    "StochasticWeightAveraging": AVERAGING,
    "GradientAccumulationScheduler": "set accumulate",
    "BaseFinetuning": "set freeze, or a lower rate in optim.groups; init=RUN starts a second stage",
}


def foreign(kind: Any) -> str | None:
    """What is wrong with a class that an installed library has built on Lightning's other package."""
    if any(base.__module__.startswith("lightning.pytorch") for base in getattr(kind, "__mro__", ())):
        return (
            f"{kind.__name__} is built on lightning.pytorch, whose classes the Trainer of pytorch_lightning "
            "refuses. In your own files trainkit redirects that import, so copy the class into one."
        )
    return None


def check(callbacks: list[Any], own_module: bool) -> list[str]:
    problems, refused = [], NEVER if own_module else NEVER | NOT_WITH_TASKS
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, pl.Callback):
            problems.append(
                f"callbacks: {foreign(type(callback)) or f'{name} must subclass pytorch_lightning.Callback.'}"
            )
        for kind, advice in refused.items():
            if isinstance(callback, getattr(pl.callbacks, kind)):
                problems.append(f"callbacks: {name} cannot run here. Instead, {advice}.")
    return problems


def check_monitors(callbacks: list[Any], reported: Collection[str]) -> list[str]:
    """Lightning would find these only after the first epoch. A callback of the user's own may log anything."""
    if not all(type(callback).__module__.startswith("pytorch_lightning") for callback in callbacks):
        return []
    watching = (
        each for each in callbacks if isinstance(each, pl.callbacks.EarlyStopping | pl.callbacks.ModelCheckpoint)
    )
    return [
        f"callbacks: {type(each).__name__} monitors '{name}', which is not reported. {suggest(name, reported)}"
        for each in watching
        if (name := each.monitor) and re.sub("_(step|epoch)$", "", name) not in [*reported, "step", "epoch"]
    ]
