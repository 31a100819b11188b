"""Which path each of a run's forward passes takes: its proved graph, or the model's own Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.engines.eager import Engine
from trainkit.engines.fast.adam import has_hooks
from trainkit.engines.fast.forward import KERNELS, FastForward
from trainkit.engines.fast.known import is_known
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.patterns import MOST_ROWS
from trainkit.engines.fast.proof import HOOKS, Proof, refusals
from trainkit.tasks import Task

FEW_ROWS, SOME_ROWS = 4, 36  # to try a model on
NAMES = {True: "training", False: "validation"}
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


def prove(task: Task, wishes: Sequence[str], rows: int) -> Proof:
    """The model in its present mode. A user's may take another branch for other rows, and so gets the real number."""
    with refusals(), task.autocast():
        if any(type(m).set_extra_state is not nn.Module.set_extra_state for m in task.model.modules()):
            raise Unproved("it has extra state, so a resume would prove another model")
        most = FEW_ROWS if KERNELS not in wishes else SOME_ROWS if is_known(task.model) else MOST_ROWS
        return Proof(task.model, sample(task, min(rows, most)))


def fast_forward(task: Task, wishes: Sequence[str], rows: int, proof: Proof | None = None) -> FastForward:
    with task.autocast():
        return FastForward(proof or prove(task, wishes, rows), wishes, rows)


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


def proved_forward(
    engine: Engine, paths: dict[bool, FastForward], first_step: int, note: Callable[[str], None], calm: set[bool]
) -> Forward:
    """`paths` are of the model as it was built, by whether gradients are on. Whenever it differs, its own Python runs.

    So a step's path follows from the model's state at that step. It would not with new captures up to some limit, as
    a resume does not know how many came before it. Each pass adds to `calm` whether it was free of the user's code.
    """
    plain, told = engine.step.forward, set()
    unwatched = not (engine.work.own_code or engine.work.callbacks)
    undisturbed_in = -1  # an epoch

    def forward(x: Tensor) -> Tensor:
        nonlocal undisturbed_in
        training = torch.is_grad_enabled()
        if training in paths and engine.number >= first_step:
            undisturbed = undisturbed_in == engine.epoch if training else unwatched
            if training and not undisturbed and epochs_run_no_own_code(engine):
                undisturbed_in = engine.epoch
            if (output := paths[training](x, undisturbed)) is not None:
                calm.add(undisturbed)
                return output
            proof = paths[training].proof
            if training not in told and proof.inputs(*proof.arguments) is None:  # else it is just an odd batch
                told.add(training)
                note(
                    f"{NAMES[training]} runs the model's own Python at step {engine.number}, and at any later one "
                    "like it, because something that forward reads is not as it was at the start"
                )
        calm.add(False)
        return plain(x)

    return forward
