"""Smith's range test: a short training whose rate grows with every step, until the loss blows up."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from torch.optim.lr_scheduler import LambdaLR

from trainkit.config.tree import Config
from trainkit.engines.eager import Engine, Place
from trainkit.errors import Mistake, RunFailed
from trainkit.files import shown, write
from trainkit.jobs.guard import guarded
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import make_recipe
from trainkit.runs.folder import holder_of
from trainkit.tasks.pictures import png
from trainkit.training.recipe import TaskRecipe

RATES = np.geomspace(1e-6, 10, 150)
SMOOTHING = 0.8
BELOW_THE_LOWEST = 3  # at the rate with the lowest loss, training is already about to fail


def lr_find(config: Config, picture: Path | None) -> float:
    if picture and (picture.suffix.lower() != ".png" or holder_of(picture.absolute())):
        raise Mistake(f"{shown(picture)} must be a .png file outside any run or sweep.")
    config.values["device"] = config["device"] | {"count": 1, "nodes": 1}
    config.values["folds"] = 1
    with guarded(config):
        recipe = make_recipe(config, Options())
        if not isinstance(recipe, TaskRecipe):
            raise Mistake("a LightningModule sets its own rates. Sweep its argument, as in -m model.lr=1e-2,1e-3,1e-4.")
        losses = _smoothed_losses(recipe)
    lowest = int(np.argmin(losses))
    if lowest < 10:
        raise RunFailed("the loss fell at no rate. Check the model and the data, or raise batch_size.")
    rate = float(f"{RATES[lowest] / BELOW_THE_LOWEST:.1e}")
    if picture:
        write(picture, _drawn(losses, rate))
    return rate


def _smoothed_losses(recipe: TaskRecipe) -> list[float]:
    torch.set_num_threads(recipe.speed["threads"])
    optimizer, batches = recipe.make_optimizer(recipe.groups()), recipe.batches()
    engine, base = Engine(replace(recipe.work(), ema=None), optimizer), optimizer.defaults.get("lr")
    if not base or engine.step.needs_closure:
        raise Mistake("this optimizer finds its own step size, so it has no rate to suggest.")
    engine.schedule = LambdaLR(optimizer, lambda step: RATES[min(step, len(RATES) - 1)] / base)
    steps = (step for epoch in itertools.count() for chunk in batches.epoch(epoch) for step in chunk.steps)
    losses: list[float] = []
    total = weight = 0.0
    for number, step in zip(range(len(RATES)), steps):
        loss = float(engine.run(iter([step]), 1, Place(0, 0, number), lambda: False).losses)
        rows = sum(batch.rows for batch in step)  # an epoch's short last batch says less
        total, weight = SMOOTHING * total + (loss if recipe.task.summed else loss * rows), SMOOTHING * weight + rows
        if not math.isfinite(loss) and not losses:
            raise RunFailed(f"the loss on the first batch is {loss}.")
        # A loss may be negative, so its rise is judged against its fall.
        if not math.isfinite(loss) or (
            number > 30 and total / weight > max(losses[:20]) + 2 * np.ptp([*losses[:20], min(losses)])
        ):
            break
        losses.append(total / weight)
    return losses


@matplotlib.rc_context({"axes.formatter.use_mathtext": False})
def _drawn(losses: list[float], rate: float) -> bytes:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(RATES[: len(losses)], losses)
    axes.axvline(rate, color="C1", linestyle=":", label=f"optim.lr={rate:g}")
    axes.set(xlabel="learning rate", ylabel="loss, smoothed")
    axes.legend()
    return png(figure)
