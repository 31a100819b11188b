"""Which path each of a run's forward passes takes: its proved graph, or the model's own Python."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.engines.eager import Engine
from trainkit.engines.fast.adam import has_hooks
from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS, FastForward
from trainkit.engines.fast.known import is_known
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.proof import HOOKS, refusals
from trainkit.tasks import Task

FEW_ROWS, MOST_ROWS = 4, 2048  # to try a model on
Forward = Callable[[Tensor], Tensor]


def sample(task: Task, rows: int) -> Tensor:
    """A made-up batch, since reading a real one could run the user's Dataset. As indices, its values are all 0."""
    field = task.description.inputs
    x = task.inputs(torch.from_numpy(np.zeros((rows, *field.raw_shape), field.raw_dtype)))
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


def fast_forward(task: Task, wishes: list[str], rows: int) -> FastForward:
    with refusals(), task.autocast():
        x = sample(task, min(rows, MOST_ROWS if KERNELS in wishes else FEW_ROWS))
        return FastForward(task.model, x, wishes, rows)


def epochs_run_no_own_code(engine: Engine) -> bool:
    """Apart from the model's, from an epoch's first step to its last."""
    if not (work := engine.work).undisturbed:
        return False
    parts = [engine.optimizer, *filter(None, [engine.schedule])]
    code = [*map(type, parts), *(function for part in parts for function in getattr(part, "lr_lambdas", ()))]
    nested = ("_schedulers", "_scale_fn_custom")  # where other schedules of torch's keep what may be the user's
    return not work.own_code or (
        all(str(getattr(each, "__module__", "")).startswith(("torch.optim.", "trainkit.")) for each in code)
        and not any(hasattr(part, name) for part in parts for name in nested)
        and not has_hooks(engine.optimizer)
        and is_known(loss := work.task.criterion)
        and not any(getattr(loss, name, True) for name in HOOKS)
    )


def proved_forward(engine: Engine, note: Callable[[str], None], plain: Forward, calm: set[bool]) -> Forward:
    """Proves the model as it was built, and never again. Whenever it differs from that, `plain` runs.

    So a step's path follows from the model's state at that step. It would not with new captures up to some limit, as
    a resume does not know how many came before it. Each pass adds to `calm` whether it was free of the user's code.
    """
    work = engine.work
    choices, task = work.speed, work.task
    wishes = [KERNELS] * ("kernels_from_step" in choices) + [CHANNELS_LAST] * bool(choices.get("channels_last"))
    first_step = choices.get("kernels_from_step", choices.get("channels_last_from_step", 0))
    if work.epochs * math.ceil(work.rows / work.batch_size / work.accumulate) < first_step:
        return plain
    # This hook is given the loss with its graph, and may take second derivatives. The kernels have none.
    if KERNELS in wishes and work.sees_loss:
        note("training runs the model's own Python, because a callback has on_before_backward")
        return plain
    paths: dict[bool, FastForward] = {}  # by whether gradients are on
    names, told = {True: "training", False: "validation"}, set()

    def prove(rows: int) -> None:
        name = names[torch.is_grad_enabled()]
        try:
            if any(type(m).set_extra_state is not nn.Module.set_extra_state for m in work.task.model.modules()):
                raise Unproved("it has extra state, so a resume would prove another model")
            path = paths[torch.is_grad_enabled()] = fast_forward(task, wishes, rows)
            note(f"{name} uses {' and '.join(path.uses)} from step {first_step}")
        except Unproved as reason:
            note(f"{name} runs the model's own Python, because {reason}")

    prove(math.ceil(work.batch_size / work.processes))
    if work.validates:
        with evaluating(work.task.model):
            prove(task.scoring_rows)

    undisturbed_in = -1  # an epoch

    def forward(x: Tensor) -> Tensor:
        nonlocal undisturbed_in
        training = torch.is_grad_enabled()
        if training in paths and engine.number >= first_step:
            undisturbed = training and undisturbed_in == engine.epoch
            if training and not undisturbed and epochs_run_no_own_code(engine):
                undisturbed_in = engine.epoch
            if (output := paths[training](x, undisturbed)) is not None:
                calm.add(undisturbed)
                return output
            proof = paths[training].proof
            if training not in told and proof.inputs(*proof.arguments) is None:  # else it is just an odd batch
                told.add(training)
                note(
                    f"{names[training]} runs the model's own Python at step {engine.number}, and at any later one "
                    "like it, because something that forward reads is not as it was at the start"
                )
        calm.add(False)
        return plain(x)

    return forward
