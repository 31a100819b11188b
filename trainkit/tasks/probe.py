"""Tries one batch before any run exists, so that shapes that do not fit cost nothing."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainkit.data.batches import Batch
from trainkit.data.dataset import Data, Split
from trainkit.data.description import Description
from trainkit.data.nested import leaves
from trainkit.errors import Mistake
from trainkit.tasks.task import Task, called

FEW_ROWS = 3
# torch has no exception class for a wrong shape, only these phrases.
SHAPE_TROUBLE = re.compile(
    r"shapes cannot be multiplied|to have \d+ channels|is invalid for input of size|size mismatch|must match the size"
    r"|Kernel size can't be greater|Output size is too small|[Ee]xpected \dD|should contain \d+ elements"
    r"|Dimension out of range|normalized_shape|must be equal to input_size|Sizes of tensors must match"
)


def probe(task: Task, split: Split, rows: int) -> float:
    """Runs forward and backward on the first `rows` rows, and returns the loss. It changes no weight."""
    batch = Batch(*task.prepare(*split.first(rows)), min(rows, len(split)))
    with trial(task, batch.x):
        loss = task.loss(batch).value
        if unused := [name for name, p in task.model.named_parameters() if is_lazy(p)]:
            raise Mistake(
                f"the model's lazy layer {unused[0].rpartition('.')[0]} is never called, and so has no size. Remove it."
            )
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            raise Mistake(f"loss '{task.terms.loss_name}' must give one number for a batch, as reduction=mean does.")
        if not loss.requires_grad:
            raise Mistake(
                "the loss depends on no parameter of the model that is trained, so there is nothing to train."
            )
        loss.backward()
        if task.own_loss or task.terms.metrics:  # so that the first validation holds no surprise
            x, y = split.first(rows)
            task.score([Batch(task.inputs(x), y, batch.rows)], "train")
    task.zero_grad()
    return loss.item()


def with_indices(description: Description, split: Split, model: nn.Module, prepare: Any) -> Description:
    """Whole numbers stay as they are for a model whose first layer with weights is an embedding."""
    indices, kinds = replace(description, inputs=description.inputs.as_indices()), (nn.Embedding, nn.EmbeddingBag)
    if indices == description or not any(isinstance(part, kinds) for part in model.modules()):
        return description

    class Reached(Exception):
        pass

    def stop(layer: nn.Module, arguments: Any) -> None:
        raise Reached(layer)

    hooks = [part.register_forward_pre_hook(stop) for part in model.modules() if _is_layer(part)]
    try:
        model(prepare(indices, split.first(FEW_ROWS)[0]))
    except Reached as reached:
        return indices if isinstance(reached.args[0], kinds) else description
    except (RuntimeError, TypeError):  # it needs floats
        pass
    finally:
        for hook in hooks:
            hook.remove()
    return description


def _is_layer(module: nn.Module) -> bool:
    return not list(module.children()) and bool(list(module.parameters()))


def look(data: Data, model: nn.Module, prepare: Any, rows: int, own_loss: bool) -> Description:
    """What a model makes of the data. `prepare(description, x)` gives its inputs."""
    split, description = data.splits["train"], data.description
    x, y = split.first(min(rows, FEW_ROWS))
    x = prepare(description, x)
    with trial(model, x):
        return Task.described(description, called(model, x), y, model, own_loss)


@contextmanager
def trial(module: nn.Module, x: Any) -> Iterator[None]:
    """Puts the buffers back afterwards, and names a shape that does not fit."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if not is_lazy(buffer)]
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        if "more than 1 value per channel" in str(error):
            raise Mistake("the model has batch norm, which needs two rows or more. Raise batch_size.") from None
        if not SHAPE_TROUBLE.search(str(error)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not re.search(r"-packages|trainkit.tasks|contextlib", frame.filename)]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise Mistake(
            f"the model does not fit inputs of shape {', '.join(str(tuple(leaf.shape)) for leaf in leaves(x))}"
            f"{where}: {error}. A constructor that takes in_shape or in_features is given the data's sizes."
        ) from None
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)
