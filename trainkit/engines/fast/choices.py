"""Which speed-ups a run gets, and putting them in place.

A choice never depends on a timing or on a warm cache, or runs would not repeat. Nor does it depend on `epochs`, so
that a run that is extended has the same bits as one that was longer from the start.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, RMSprop

from trainkit.engines.eager import Engine
from trainkit.engines.fast.adam import DirectAdam
from trainkit.engines.fast.cuda import Cuda
from trainkit.engines.fast.cuda_graph import GraphedStep
from trainkit.engines.fast.fusing import where_it_suits
from trainkit.engines.fast.known import is_known
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.proof import Proof, refusals
from trainkit.engines.fast.survey import multiply_adds
from trainkit.engines.work import Work
from trainkit.tasks import Task

# In multiply-adds of a forward pass.
WORK_FOR_A_THREAD = 10_000_000  # in a step. With less, waking another thread costs more than it gives.
WORK_FOR_A_COMPILE = 1_000_000_000  # On this much, the kernels save about what compiling them takes.
PREDICTING_FOR_A_COMPILE = 20 * WORK_FOR_A_COMPILE  # In large batches and with no gradients, they save less.


def choose(work: Work, cores: int) -> dict[str, Any]:
    """For the user's own model these are wishes, which `speed_up` has yet to prove. None of its code runs here."""
    task, rows = work.task, math.ceil(work.batch_size / work.processes)
    cost = multiply_adds(task.model, task.description.inputs.shape)
    choices: dict[str, Any] = {
        "threads": min(max(cost * rows // WORK_FOR_A_THREAD, 1), cores),
        "optimizer": optimizer_options(work) if has_dense_gradients(task.learned) else {},
    }
    if work.compile or task.terms.precision not in ("32", "bf16") or not is_flat(task):
        return choices
    if work.task.device.type == "cuda" and choices["optimizer"].get("fused"):
        # Callbacks and other ranks need Python to run within the step.
        choices["cuda_graph"] = not work.callbacks and work.processes == 1
    if work.task.device.type == "cpu":
        from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS

        # Short epochs begin on the plain path, so that a run too short to earn back a compile never makes one.
        steps = math.ceil(WORK_FOR_A_COMPILE / (cost * work.batch_size * work.accumulate))
        first_step = 0 if cost * work.rows >= WORK_FOR_A_COMPILE else steps
        wishes = wishes_for(task, rows)
        if KERNELS in wishes:
            choices["kernels_from_step"] = first_step
        elif wishes and not is_known(work.task.model):
            choices["channels_last_from_step"] = first_step  # Dynamo takes as long as a compile
        if CHANNELS_LAST in wishes:
            choices["channels_last"] = True
    return choices


def is_flat(task: Task) -> bool:
    """Whether one tensor goes in, and one row of numbers comes out. A proof needs to make such a batch up."""
    return task.FLAT and task.description.inputs.IS_TENSOR


def has_dense_gradients(model: nn.Module) -> bool:
    return not any(getattr(module, "sparse", None) is True for module in model.modules()) and all(
        not is_lazy(p) and p.is_floating_point() and p.is_contiguous() for p in model.parameters() if p.requires_grad
    )


def wishes_for(task: Task, rows: int) -> list[str]:
    """The rewritings that may pay on this CPU, judged from the shapes of the weights."""
    from trainkit.engines.fast import conv, dense
    from trainkit.engines.fast.codegen import this_cpu
    from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS, rewrite
    from trainkit.engines.fast.paths import sample

    model, weights = task.model, [p for p in task.model.parameters() if not is_lazy(p)]
    filters = [weight for weight in weights if weight.ndim == 4]
    small = sum(weight.numel() for weight in weights if dense.suits(weight))
    mostly_small = small * rows >= dense.LEAST_WORK and 10 * small >= sum(weight.numel() for weight in weights)
    kernels = task.terms.precision == "32" and this_cpu() and (mostly_small or any(map(conv.suits, filters)))
    wishes = [KERNELS] * bool(kernels) + [CHANNELS_LAST] * bool(filters)
    if wishes and is_known(model):  # then it costs next to nothing to find out
        with suppress(Unproved), refusals(), task.autocast():
            proof = Proof(model, sample(task, 2))
            return rewrite(proof, proof.examples, wishes, rows).uses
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


def for_predicting(task: Task, rows: int) -> nn.Module:
    """The model, with the kernels in it if there are enough rows."""
    model = task.model
    if not is_flat(task):
        return model
    least_work = rows * sum(p.numel() for p in model.parameters() if not is_lazy(p))
    if not is_known(model):  # importing Dynamo and capturing take several times as long as a compile
        least_work = rows * multiply_adds(model, task.description.inputs.shape) // 5
    if (task.device.type, task.terms.precision) != ("cpu", "32") or least_work < PREDICTING_FOR_A_COMPILE:
        return model
    from trainkit.engines.fast.forward import KERNELS, Fallback
    from trainkit.engines.fast.paths import evaluating, fast_forward

    with suppress(Unproved), evaluating(model):
        if KERNELS in wishes_for(task, task.scoring_rows):
            return Fallback(model, fast_forward(task, [KERNELS], task.scoring_rows))
    return model


def speed_up(engine: Engine, note: Callable[[str], None]) -> None:
    """`work.speed` may come from a stored run, so nothing in it is trusted without its proof."""
    work = engine.work
    choices, step, watch = work.speed, engine.step, work.own_code or work.callbacks
    fused = choices.get("optimizer", {}).get("fused")
    graphed = choices.get("cuda_graph") and work.task.device.type == "cuda"
    calm: set[bool] = set()
    if fused and not graphed and type(engine.optimizer) in (Adam, AdamW):
        step.update = DirectAdam(engine.optimizer)
    if fused and watch:
        step.update = where_it_suits(engine.optimizer, step.update, calm)
    if ("kernels_from_step" in choices or choices.get("channels_last")) and work.task.device.type == "cpu":
        from trainkit.engines.fast.paths import proved_forward

        step.forward = proved_forward(engine, note, step.forward, calm)
    if graphed:
        engine.take = GraphedStep(step, work.task.model, note, Cuda(work.task.device), watch)
