"""Which speed-ups a run gets.

A choice never depends on a timing or on a warm cache, or runs would not repeat. Nor does it depend on `epochs`, so
that a run that is extended has the same bits as one that was longer from the start.
"""

import math
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, RMSprop

from trainkit.data.dataset import Split
from trainkit.engines.fast import links, patterns
from trainkit.engines.fast.compiled.parts import LOSSES, RULES
from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS, rewrite
from trainkit.engines.fast.known import is_known
from trainkit.engines.fast.native.cpu import this_cpu
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.paths import sample
from trainkit.engines.fast.proof import Proof, refusals
from trainkit.engines.fast.survey import multiply_adds
from trainkit.engines.work import Work
from trainkit.models.table import TableEmbedding
from trainkit.tasks import Task

# In multiply-adds of a forward pass.
WORK_FOR_A_THREAD = 10_000_000  # in a step. With less, waking another thread costs more than it gives.
WORK_FOR_A_COMPILE = 1_000_000_000  # On this much, the kernels save about what compiling them takes.
WORK_AROUND_A_STEP = 2_500_000  # Python and autograd, which only the compiled engine saves


def choose(work: Work, cores: int) -> dict[str, Any]:
    """For the user's own model these are wishes, which `engine_for` has yet to prove. None of its code runs here."""
    task, rows = work.task, math.ceil(work.batch_size / work.processes)
    cost = multiply_adds(task.model, task.description.inputs.shape)
    choices: dict[str, Any] = {
        "threads": min(max(cost * rows // WORK_FOR_A_THREAD, 1), cores),
        "optimizer": optimizer_options(work) if has_dense_gradients(task.learned) else {},
    }
    if work.compile or task.terms.precision == "16" or not is_flat(task):
        return choices
    if task.device.type == "cuda" and choices["optimizer"].get("fused") and task.terms.precision != "64":
        # Callbacks and other ranks need Python to run within the step.
        choices["cuda_graph"] = not work.callbacks and work.processes == 1
    if task.device.type != "cpu":
        return choices

    def first_step(around: int) -> int:
        """Short epochs begin on the plain path, so that a run too short to earn back a compile never makes one."""
        if cost * work.rows + around * len(work.batches.steps) >= WORK_FOR_A_COMPILE:
            return 0
        return math.ceil(WORK_FOR_A_COMPILE / (cost * work.batch_size * work.accumulate + around))

    if may_compile(work):  # a model that needs no Dynamo is ready at once, if it has ever been compiled
        choices["compiled_from_step"] = 0 if is_known(task.model) else first_step(WORK_AROUND_A_STEP)
    wishes = wishes_for(task, rows, look="compiled_from_step" not in choices)
    if KERNELS in wishes:
        choices["kernels_from_step"] = first_step(0)
    elif wishes and not is_known(task.model):
        choices["channels_last_from_step"] = first_step(0)  # Dynamo takes as long as a compile
    if CHANNELS_LAST in wishes:
        choices["channels_last"] = True
    return choices


def may_compile(work: Work) -> bool:
    """Whether all but the model's graph suits the compiled engine."""
    task, maker = work.task, work.make_optimizer
    alone = work.processes == 1 and not work.callbacks and type(work.batches.split) is Split
    parts = type(task.criterion) in LOSSES and getattr(maker, "func", None) in RULES
    return alone and parts and task.device.type == "cpu" and is_flat(task) and may_be_a_chain(task)


def may_be_a_chain(task: Task) -> bool:
    """Judged from the layers that hold tensors."""
    holders = {type(m) for m in task.model.modules() if [*m.parameters(False), *m.buffers(False)]}
    others = [kind for kind in holders - {nn.Linear, nn.Conv2d} if kind.__module__.startswith("torch.")]
    weights = (p for m in task.model.modules() if type(m) is not TableEmbedding for p in m.parameters(False))
    small = all(not is_lazy(p) and (p.ndim == 1 or links.suits(p)) for p in weights)
    return bool(this_cpu()) and not task.low and small and not others


def is_flat(task: Task) -> bool:
    """Whether one tensor goes in, and one row of numbers comes out. A proof needs to make such a batch up."""
    return task.FLAT and task.description.inputs.IS_TENSOR


def has_dense_gradients(model: nn.Module) -> bool:
    return not any(getattr(module, "sparse", None) is True for module in model.modules()) and all(
        not is_lazy(p) and p.is_floating_point() and p.is_contiguous() for p in model.parameters() if p.requires_grad
    )


def wishes_for(task: Task, rows: int, look: bool = True) -> list[str]:
    """The rewritings that may pay on this CPU, judged from the shapes of the weights."""
    model, weights = task.model, [p for p in task.model.parameters() if not is_lazy(p)]
    filters = [weight for weight in weights if weight.ndim == 4]
    small = sum(weight.numel() for weight in weights if weight.ndim == 2 and links.suits(weight))
    mostly_small = small * rows >= patterns.LEAST_WORK and 10 * small >= sum(weight.numel() for weight in weights)
    kernels = not task.low and this_cpu() and (mostly_small or any(map(links.suits, filters)))
    wishes = [KERNELS] * bool(kernels) + [CHANNELS_LAST] * (bool(filters) and task.terms.precision != "64")
    if look and wishes and is_known(model):  # then it costs next to nothing to find out
        with suppress(Unproved), refusals(), task.autocast():
            return rewrite(Proof(model, sample(task, 2)), wishes, rows).uses
    return wishes


def optimizer_options(work: Work) -> dict[str, Any]:
    maker: Any = work.make_optimizer
    kind, device = maker.func, work.task.device.type
    if device == "mps" or {"fused", "foreach", "capturable", "differentiable"} & set(maker.keywords):
        return {}
    if kind in (Adam, AdamW):
        return {"fused": True} | ({"capturable": True} if device == "cuda" else {})
    # Fused SGD makes its momentum uninitialised, for the first step to fill. A scaler may skip that step.
    if kind is SGD and device == "cuda" and work.task.terms.precision != "16":
        return {"fused": True}
    # With Nesterov's momentum, foreach writes over the gradients, which are logged afterwards.
    return {"foreach": True} if kind in (SGD, RMSprop) and not maker.keywords.get("nesterov") else {}
