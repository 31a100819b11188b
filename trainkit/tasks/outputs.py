"""Getting a model's output, and finding out what it is."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Forward = Callable[..., Any]  # the model, or a speed-up in its place


def called(model: Forward, x: Any) -> Any:
    """A tuple is its arguments, and a dict its keywords."""
    if isinstance(x, Tensor):
        output = model(x)
    else:
        output = model(*x) if type(x) in (tuple, list) else model(**x) if isinstance(x, Mapping) else model(x)
    if isinstance(output, Tensor):
        return output
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else getattr(output, "logits", output)


def logs(probabilities: Tensor) -> Tensor:
    """Finite, even where a model was sure."""
    return probabilities.clamp(min=1e-30).log()


def logits(probabilities: Tensor) -> Tensor:
    return logs(probabilities) - logs(1 - probabilities)


def gathered(parts: Iterable[Tensor], rows: int) -> Tensor:
    """Joins batches in one block.

    Small tensors kept between large batches would stop the allocator from reusing those batches' memory, which would
    then grow with the split.
    """
    block, count = torch.empty(0), 0
    for part in parts:
        block = block if count else part.new_empty(rows, *part.shape[1:])
        block[count : count + len(part)], count = part, count + len(part)
    return block


@torch.no_grad()
def broadcasts(loss: Any, output: Tensor, y: Tensor) -> bool:
    """Whether it is blind to the order of the targets, or fails, with these shapes."""
    made_up = torch.linspace(0.2, 0.8, output.numel()).to(output).view(output.shape)
    try:
        loss = copy.deepcopy(loss)
        return bool(torch.isclose(loss(made_up, y), loss(made_up, y.roll(1, 0)), rtol=1e-6))
    except (RuntimeError, ValueError):
        return True


def ends_in_sigmoid(output: Tensor) -> bool:
    node: Any = output.grad_fn
    while node and node.name().startswith(("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Permute", "ToCopy")):
        node = node.next_functions[0][0]
    return bool(node) and node.name().startswith("Sigmoid")
