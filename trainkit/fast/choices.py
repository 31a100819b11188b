"""Which speed-ups a run gets, and putting them in place.

A choice never depends on a timing or on a warm cache, or runs would not repeat. Nor does it depend on `epochs`, so
that a run that is extended has the same bits as one that was longer from the start.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from trainkit.data.batches import Batch
from trainkit.fast.adam import DirectAdam
from trainkit.fast.graphs import GraphedStep

if TYPE_CHECKING:
    from trainkit.training.predictor import Predictor
    from trainkit.training.setup import Setup
    from trainkit.training.state import State

# In multiply-adds of a forward pass.
WORK_FOR_A_THREAD = 10_000_000  # in a step. With less, waking another thread costs more than it gives.
WORK_FOR_A_COMPILE = 1_000_000_000  # On this much, the kernels save about what compiling them takes.
PREDICTING_FOR_A_COMPILE = 20 * WORK_FOR_A_COMPILE  # In large batches and with no gradients, they save less.
Forward = Callable[[Tensor], Tensor]


def choose(setup: Setup, cores: int) -> dict[str, Any]:
    predictor, train = setup.predictor, setup.data.splits["train"]
    x = predictor.inputs(next(train.read([torch.arange(min(len(train), 3))]))[0])
    rows = math.ceil(setup.batch_size / setup.processes)
    try:
        model = copy.deepcopy(setup.model)  # looked at in place of the real one, whose state must not move
    except Exception:
        return {"threads": cores}
    with predictor.autocast():
        work, in_convolutions = survey(model, x)
    dense = all(
        p.grad is not None and not p.grad.is_sparse and p.is_floating_point() and p.is_contiguous()
        for p in model.parameters()
        if p.requires_grad
    )
    choices: dict[str, Any] = {
        "threads": min(max(work * rows // WORK_FOR_A_THREAD, 1), cores),
        "optimizer": optimizer_options(setup) if dense else {},
    }
    if setup.compile:
        return choices
    if setup.device.type == "cuda" and choices["optimizer"].get("fused") and predictor.precision in ("32", "bf16"):
        from trainkit.fast.patterns import is_pure

        # Callbacks and other ranks need Python to run within the step.
        choices["cuda_graph"] = not setup.callbacks and setup.processes == 1 and is_pure(model)
    if setup.device.type == "cpu":
        chains = fused_chains(model, rows) if predictor.precision == "32" else set()
        if chains:
            # Short epochs begin on the plain path, so that a run too short to earn back a compile never makes one.
            steps = math.ceil(WORK_FOR_A_COMPILE / (work * setup.batch_size * setup.accumulate))
            choices["kernels_from_step"] = 0 if work * len(train) >= WORK_FOR_A_COMPILE else steps
        if in_convolutions and "ConvChain" not in chains and predictor.precision in ("32", "bf16"):
            choices["channels_last"] = agrees(model, channels_last(model), x)
    return choices


def survey(model: nn.Module, x: Tensor) -> tuple[int, int]:
    """Multiply-adds for one row, in all and in convolutions. Leaves the gradients of that pass in `model`."""
    work = {True: 0, False: 0}

    def count(module: nn.Module, inputs: object, output: Tensor) -> None:
        work[isinstance(module, nn.Conv2d)] += output.numel() * module.weight[0].numel() // len(x)  # type: ignore[index]

    layers = (module for module in model.modules() if isinstance(module, nn.Linear | nn.modules.conv._ConvNd))
    hooks = [layer.register_forward_hook(count) for layer in layers]
    model(x).sum().backward()
    for hook in hooks:
        hook.remove()
    # Layers of other kinds use each weight at least once for each step of a sequence.
    weights = sum(p.numel() for p in model.parameters()) * (x.shape[1] if x.ndim == 3 else 1)
    return max(work[True] + work[False], weights), work[True]


def optimizer_options(setup: Setup) -> dict[str, Any]:
    maker: Any = setup.make_optimizer
    kind, device = maker.func, setup.device.type
    if device == "mps" or {"fused", "foreach", "capturable", "differentiable"} & set(maker.keywords):
        return {}
    if kind in (Adam, AdamW):
        return {"fused": True} | ({"capturable": True} if device == "cuda" else {})
    return {"fused": True} if kind is SGD and device == "cuda" else {"foreach": True} if kind in (SGD, RMSprop) else {}


def fused_chains(model: nn.Module, rows: int) -> set[str]:
    """The kinds of module in the model once the kernels are in it. None, if no kernel would win on this CPU."""
    from trainkit.fast.codegen import this_cpu
    from trainkit.fast.patterns import rewrite

    cpu = this_cpu()
    traced = rewrite(model, cpu, rows) if cpu else None
    return set() if traced is None else {type(module).__name__ for module in traced.modules()}


def channels_last(model: Forward) -> Forward:
    """Only the input changes its layout, and convolutions pass that on. The weights stay as they are."""
    return lambda x: model(torch.empty_like(x, memory_format=torch.channels_last).copy_(x) if x.ndim == 4 else x)


@torch.no_grad()
def agrees(plain: Forward, other: Forward, x: Tensor) -> bool:
    """False for a model that calls `view`, or whose dropout would fall on other values."""
    outputs = []
    for forward in (plain, other):
        torch.default_generator.manual_seed(0)
        try:
            outputs.append(forward(x))
        except RuntimeError:
            return False
    return torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-4 * float(outputs[0].abs().max()))


def with_kernels(setup: Setup, state: State, first_step: int) -> Forward:
    from trainkit.fast.codegen import this_cpu
    from trainkit.fast.patterns import python_state, rewrite

    model, cpu = setup.model, this_cpu()
    traces: dict[bool, tuple[Any, Forward]] = {}

    def forward(x: Tensor) -> Tensor:
        if cpu is None or state.progress.step < first_step:
            return model(x)
        # A callback may change an attribute, a mode or a hook at any time, and a trace would not follow.
        now = python_state(model) if setup.callbacks else None
        if model.training not in traces or traces[model.training][0] != now:
            traced = rewrite(model, cpu, math.ceil(setup.batch_size / setup.processes))
            traces[model.training] = now, model if traced is None else traced.forward
        return traces[model.training][1](x)

    return forward


def for_predicting(predictor: Predictor, rows: int) -> nn.Module:
    """The model, with the kernels in it if there are enough rows."""
    model = predictor.model
    least_work = rows * sum(p.numel() for p in model.parameters())
    if (predictor.device.type, predictor.precision) != ("cpu", "32") or least_work < PREDICTING_FOR_A_COMPILE:
        return model
    from trainkit.fast.codegen import this_cpu
    from trainkit.fast.patterns import rewrite

    cpu = this_cpu()
    return (cpu and rewrite(model, cpu, predictor.scoring_rows)) or model


def speed_up(setup: Setup, state: State, note: Callable[[str], None]) -> Callable[[Sequence[Batch]], Tensor]:
    choices, step = setup.speed, state.step
    if "kernels_from_step" in choices:
        step.forward = with_kernels(setup, state, choices["kernels_from_step"])
    if choices.get("channels_last"):
        step.forward = channels_last(step.forward)
    if choices.get("cuda_graph"):
        return GraphedStep(step, setup.model, note)
    if type(state.optimizer) in (Adam, AdamW) and choices.get("optimizer") and not setup.callbacks:
        step.update = DirectAdam(state.optimizer)
    return step
