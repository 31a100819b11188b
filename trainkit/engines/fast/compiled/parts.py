"""Which pieces stand for a run's loss and its optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from trainkit.engines.fast.native import losses, optimizers
from trainkit.engines.fast.native.inputs import Table
from trainkit.engines.fast.native.layers import BothClasses, Layer
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.proof import HOOKS
from trainkit.tasks import Task

LOSSES: dict[type, type[losses.Loss]] = {
    nn.CrossEntropyLoss: losses.CrossEntropy,
    nn.NLLLoss: losses.CrossEntropy,  # a task gives it log-probabilities
    nn.BCEWithLogitsLoss: losses.BinaryOfScores,
    nn.BCELoss: losses.BinaryOfProbabilities,
    nn.MSELoss: losses.Squared,
    nn.L1Loss: losses.Absolute,
    nn.HuberLoss: losses.Huber,
}
RULES: dict[type, type[optimizers.Rule]] = {Adam: optimizers.Adam, AdamW: optimizers.Adam, SGD: optimizers.SGD}


def loss_of(task: Task, outs: int, y: Table) -> tuple[losses.Loss, list[Tensor]]:
    """The piece, and the arrays of its Settings."""
    loss: Any = task.criterion
    if type(loss) not in LOSSES or "forward" in vars(loss) or any(getattr(loss, name, True) for name in HOOKS):
        raise Unproved("the loss is not a plain one of torch's")
    labels = not y.dtype.is_floating_point
    if loss.reduction == "none" or (y.dtype, y.size) != ((torch.int64, 1) if labels else (task.dtype, outs)):
        raise Unproved("the loss does not give one number for these targets")
    given = [getattr(loss, name, None) for name in ("weight", "pos_weight")]
    weights = [torch.ones(outs) if each is None else each.detach().expand(outs) for each in given]
    numbers = [getattr(loss, "label_smoothing", getattr(loss, "delta", 0)), getattr(loss, "ignore_index", -100)]
    arrays = [*weights, *(torch.tensor([number], dtype=task.dtype) for number in numbers)]
    uneven = given[0] is not None or numbers[1] >= 0 or getattr(task.target, "ignored", None) is not None
    return LOSSES[type(loss)](outs, labels, uneven), [each.to(task.dtype).contiguous() for each in arrays]


def second_class(task: Task, outs: int) -> tuple[Layer, ...]:
    """For a model that gives one score for two classes."""
    if outs == task.target.width:
        return ()
    scores = torch.tensor([[0.25], [0.5], [0.75]], dtype=task.dtype)
    both = task.shaped(scores, 3)
    low, middle, high = both[:, 0].tolist()
    if not torch.equal(both[:, 1:], scores) or middle - low != high - middle:
        raise Unproved("its one output does not give both classes' in a straight line")
    return (BothClasses(1, 2 * low - middle, 4 * (middle - low)),)


def rule_of(optimizer: Optimizer) -> optimizers.Rule:
    groups = optimizer.param_groups
    rules = {RULES[type(optimizer)].of(group) for group in groups} if type(optimizer) in RULES else set()
    if len(rules) != 1 or any(group.get("differentiable") or group.get("dampening") for group in groups):
        raise Unproved("the optimizer is not one kind of Adam, or of SGD with no dampening, for all parameters")
    return rules.pop()
