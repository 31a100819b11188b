"""Which speed-ups a run gets, and putting them in place.

A choice never depends on a timing or on a warm cache, or runs would not repeat. Nor does it depend on `epochs`, so
that a run that is extended has the same bits as one that was longer from the start.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, RMSprop

from trainkit.data.batches import Batch
from trainkit.fast.adam import DirectAdam
from trainkit.fast.cuda import Cuda
from trainkit.fast.fusing import where_it_suits
from trainkit.fast.graphs import GraphedStep
from trainkit.fast.known import is_known
from trainkit.fast.operations import Unproved
from trainkit.fast.proof import Proof, refusals
from trainkit.fast.survey import multiply_adds

if TYPE_CHECKING:
    from trainkit.training.predictor import Predictor
    from trainkit.training.setup import Setup
    from trainkit.training.state import State

# In multiply-adds of a forward pass.
WORK_FOR_A_THREAD = 10_000_000  # in a step. With less, waking another thread costs more than it gives.
WORK_FOR_A_COMPILE = 1_000_000_000  # On this much, the kernels save about what compiling them takes.
PREDICTING_FOR_A_COMPILE = 20 * WORK_FOR_A_COMPILE  # In large batches and with no gradients, they save less.


def choose(setup: Setup, cores: int) -> dict[str, Any]:
    """For the user's own model these are wishes, which `speed_up` has yet to prove. None of its code runs here."""
    predictor, rows = setup.predictor, math.ceil(setup.batch_size / setup.processes)
    work = multiply_adds(setup.model, predictor.description.in_shape)
    choices: dict[str, Any] = {
        "threads": min(max(work * rows // WORK_FOR_A_THREAD, 1), cores),
        "optimizer": optimizer_options(setup) if has_dense_gradients(setup.model) else {},
    }
    if setup.compile or predictor.precision not in ("32", "bf16"):
        return choices
    if setup.device.type == "cuda" and choices["optimizer"].get("fused"):
        # Callbacks and other ranks need Python to run within the step.
        choices["cuda_graph"] = not setup.callbacks and setup.processes == 1
    if setup.device.type == "cpu":
        from trainkit.fast.forward import CHANNELS_LAST, KERNELS

        # Short epochs begin on the plain path, so that a run too short to earn back a compile never makes one.
        steps = math.ceil(WORK_FOR_A_COMPILE / (work * setup.batch_size * setup.accumulate))
        first_step = 0 if work * len(setup.data.splits["train"]) >= WORK_FOR_A_COMPILE else steps
        wishes = wishes_for(predictor, rows)
        if KERNELS in wishes:
            choices["kernels_from_step"] = first_step
        elif wishes and not is_known(setup.model):
            choices["channels_last_from_step"] = first_step  # Dynamo takes as long as a compile
        if CHANNELS_LAST in wishes:
            choices["channels_last"] = True
    return choices


def has_dense_gradients(model: nn.Module) -> bool:
    return not any(getattr(module, "sparse", None) is True for module in model.modules()) and all(
        not is_lazy(p) and p.is_floating_point() and p.is_contiguous() for p in model.parameters() if p.requires_grad
    )


def wishes_for(predictor: Predictor, rows: int) -> list[str]:
    """The rewritings that may pay on this CPU, judged from the shapes of the weights."""
    from trainkit.fast import conv, dense
    from trainkit.fast.codegen import this_cpu
    from trainkit.fast.forward import CHANNELS_LAST, KERNELS, rewrite
    from trainkit.fast.paths import sample

    model, weights = predictor.model, [p for p in predictor.model.parameters() if not is_lazy(p)]
    filters = [weight for weight in weights if weight.ndim == 4]
    small = sum(weight.numel() for weight in weights if dense.suits(weight))
    mostly_small = small * rows >= dense.LEAST_WORK and 10 * small >= sum(weight.numel() for weight in weights)
    kernels = predictor.precision == "32" and this_cpu() and (mostly_small or any(map(conv.suits, filters)))
    wishes = [KERNELS] * bool(kernels) + [CHANNELS_LAST] * bool(filters)
    if wishes and is_known(model):  # then it costs next to nothing to find out
        with suppress(Unproved), refusals(), predictor.autocast():
            proof = Proof(model, sample(predictor, 2))
            return rewrite(proof, proof.examples, wishes, rows).uses
    return wishes


def optimizer_options(setup: Setup) -> dict[str, Any]:
    maker: Any = setup.make_optimizer
    kind, device = maker.func, setup.device.type
    if device == "mps" or {"fused", "foreach", "capturable", "differentiable"} & set(maker.keywords):
        return {}
    if kind in (Adam, AdamW):
        return {"fused": True} | ({"capturable": True} if device == "cuda" else {})
    # Fused SGD makes its momentum uninitialised, for the first step to fill. A scaler may skip that step.
    if kind is SGD and device == "cuda" and setup.predictor.precision != "16":
        return {"fused": True}
    # With Nesterov's momentum, foreach writes over the gradients, which are logged afterwards.
    return {"foreach": True} if kind in (SGD, RMSprop) and not maker.keywords.get("nesterov") else {}


def for_predicting(predictor: Predictor, rows: int) -> nn.Module:
    """The model, with the kernels in it if there are enough rows."""
    model = predictor.model
    least_work = rows * sum(p.numel() for p in model.parameters() if not is_lazy(p))
    if not is_known(model):  # importing Dynamo and capturing take several times as long as a compile
        least_work = rows * multiply_adds(model, predictor.description.in_shape) // 5
    if (predictor.device.type, predictor.precision) != ("cpu", "32") or least_work < PREDICTING_FOR_A_COMPILE:
        return model
    from trainkit.fast.forward import KERNELS, Fallback
    from trainkit.fast.paths import evaluating, fast_forward

    with suppress(Unproved), evaluating(model):
        if KERNELS in wishes_for(predictor, predictor.scoring_rows):
            return Fallback(model, fast_forward(predictor, [KERNELS], predictor.scoring_rows))
    return model


def speed_up(setup: Setup, state: State, note: Callable[[str], None]) -> Callable[[Sequence[Batch]], Tensor]:
    """`setup.speed` may come from a stored run, so nothing in it is trusted without its proof."""
    choices, step, watch = setup.speed, state.step, setup.own_code or bool(setup.callbacks)
    fused = choices.get("optimizer", {}).get("fused")
    graphed = choices.get("cuda_graph") and setup.device.type == "cuda"
    calm: set[bool] = set()
    if fused and not graphed and type(state.optimizer) in (Adam, AdamW):
        step.update = DirectAdam(state.optimizer)
    if fused and watch:
        step.update = where_it_suits(state.optimizer, step.update, calm)
    if ("kernels_from_step" in choices or choices.get("channels_last")) and setup.device.type == "cpu":
        from trainkit.fast.paths import proved_forward

        step.forward = proved_forward(setup, state, note, step.forward, calm)
    return GraphedStep(step, setup.model, note, Cuda(setup.device), watch) if graphed else step
