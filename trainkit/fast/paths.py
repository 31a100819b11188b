"""Which path each of a run's forward passes takes: its proved graph, or the model's own Python."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.dataset import Split
from trainkit.fast.adam import has_hooks
from trainkit.fast.forward import CHANNELS_LAST, KERNELS, FastForward
from trainkit.fast.known import is_known
from trainkit.fast.operations import Unproved
from trainkit.fast.proof import HOOKS, refusals

if TYPE_CHECKING:
    from trainkit.training.predictor import Predictor
    from trainkit.training.setup import Setup
    from trainkit.training.state import State

FEW_ROWS, MOST_ROWS = 4, 2048  # to try a model on
Forward = Callable[[Tensor], Tensor]


def sample(predictor: Predictor, rows: int) -> Tensor:
    """A made-up batch, since reading a real one could run the user's Dataset. As indices, its values are all 0."""
    description = predictor.description
    x = predictor.inputs(torch.from_numpy(np.zeros((rows, *description.raw_shape), description.raw_dtype)))
    return x.copy_(torch.rand(x.shape, generator=torch.Generator().manual_seed(0))) if x.is_floating_point() else x


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Sets the flags directly: the model's own `train` may do more, and must be called no more often than it is."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def fast_forward(predictor: Predictor, wishes: list[str], rows: int) -> FastForward:
    with refusals(), predictor.autocast():
        x = sample(predictor, min(rows, MOST_ROWS if KERNELS in wishes else FEW_ROWS))
        return FastForward(predictor.model, x, wishes, rows)


def epochs_run_no_own_code(setup: Setup, state: State) -> bool:
    """Apart from the model's, from an epoch's first step to its last."""
    if setup.step_by_step or setup.trainer or type(setup.data.splits["train"]) is not Split:
        return False
    parts = [state.optimizer, *[state.schedule] * setup.schedule_by_step]
    code = [*map(type, parts), *(function for part in parts for function in getattr(part, "lr_lambdas", ()))]
    nested = ("_schedulers", "_scale_fn_custom")  # where other schedules of torch's keep what may be the user's
    return not setup.own_code or (
        all(str(getattr(each, "__module__", "")).startswith(("torch.optim.", "trainkit.")) for each in code)
        and not any(hasattr(part, name) for part in parts for name in nested)
        and not has_hooks(state.optimizer)
        and is_known(loss := setup.predictor.objective.loss)
        and not any(getattr(loss, name, True) for name in HOOKS)
    )


def proved_forward(setup: Setup, state: State, note: Callable[[str], None], plain: Forward, calm: set[bool]) -> Forward:
    """Proves the model as it was built, and never again. Whenever it differs from that, `plain` runs.

    So a step's path follows from the model's state at that step. It would not with new captures up to some limit, as
    a resume does not know how many came before it. Each pass adds to `calm` whether it was free of the user's code.
    """
    from pytorch_lightning.utilities.model_helpers import is_overridden

    choices, predictor, progress = setup.speed, setup.predictor, state.progress
    wishes = [KERNELS] * ("kernels_from_step" in choices) + [CHANNELS_LAST] * bool(choices.get("channels_last"))
    first_step = choices.get("kernels_from_step", choices.get("channels_last_from_step", 0))
    if setup.epochs * math.ceil(len(setup.data.splits["train"]) / setup.batch_size / setup.accumulate) < first_step:
        return plain
    # This hook is given the loss with its graph, and may take second derivatives. The kernels have none.
    if KERNELS in wishes and any(is_overridden("on_before_backward", callback) for callback in setup.callbacks):
        note("training runs the model's own Python, because a callback has on_before_backward")
        return plain
    paths: dict[bool, FastForward] = {}  # by whether gradients are on
    names, told = {True: "training", False: "validation"}, set()

    def prove(rows: int) -> None:
        name = names[torch.is_grad_enabled()]
        try:
            if any(type(m).set_extra_state is not nn.Module.set_extra_state for m in setup.model.modules()):
                raise Unproved("it has extra state, so a resume would prove another model")
            path = paths[torch.is_grad_enabled()] = fast_forward(predictor, wishes, rows)
            note(f"{name} uses {' and '.join(path.uses)} from step {first_step}")
        except Unproved as reason:
            note(f"{name} runs the model's own Python, because {reason}")

    prove(math.ceil(setup.batch_size / setup.processes))
    if "val" in setup.data.splits:
        with evaluating(setup.model):
            prove(predictor.scoring_rows)

    undisturbed_in = -1  # an epoch

    def forward(x: Tensor) -> Tensor:
        nonlocal undisturbed_in
        training = torch.is_grad_enabled()
        if training in paths and progress.step >= first_step:
            undisturbed = training and undisturbed_in == progress.epoch
            if training and not undisturbed and epochs_run_no_own_code(setup, state):
                undisturbed_in = progress.epoch
            if (output := paths[training](x, undisturbed)) is not None:
                calm.add(undisturbed)
                return output
            proof = paths[training].proof
            if training not in told and proof.inputs(*proof.arguments) is None:  # else it is just an odd batch
                told.add(training)
                note(
                    f"{names[training]} runs the model's own Python at step {progress.step}, and at any later one "
                    "like it, because something that forward reads is not as it was at the start"
                )
        calm.add(False)
        return plain(x)

    return forward
