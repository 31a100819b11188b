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
from torch.overrides import TorchFunctionMode

from trainkit.data.batches import Batch
from trainkit.data.dataset import Data, Split
from trainkit.data.description import Description
from trainkit.data.nested import leaves
from trainkit.errors import Mistake
from trainkit.tasks.outputs import called
from trainkit.tasks.task import Task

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


def with_indices(data: Data, model: nn.Module, prepare: Any) -> Description:
    """Whole numbers stay as they are for a model that looks them up before it does anything else with them."""
    indices = replace(data.description, inputs=data.description.inputs.as_indices())
    if indices == data.description:
        return indices
    x = prepare(indices, data.splits["train"].first(FEW_ROWS)[0])
    try:
        with trial(model, x), FirstUse(x):
            model(x)
    except FirstUse.Found as found:
        return indices if found.args[0] else data.description
    except Exception:  # it needs floats, or other arguments; a real fault comes again with the first batch
        pass
    return data.description


class FirstUse(TorchFunctionMode):
    """Follows whole numbers through a model, and raises when they are looked up, or become floats."""

    LOOK_UPS = ("embedding", "embedding_bag", "one_hot", "index_select", "gather")

    class Found(BaseException):
        pass

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.derived = [x]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def derives(value: Any) -> bool:
            return any(leaf is known for leaf in leaves(value) for known in self.derived)

        name, used = getattr(func, "__name__", ""), derives((args, kwargs))
        if used and (name in self.LOOK_UPS or (name == "__getitem__" and derives(args[1]))):
            raise self.Found(True)
        result = func(*args, **(kwargs or {}))
        if used and any(leaf.is_floating_point() for leaf in leaves(result)):
            raise self.Found(False)
        self.derived += [leaf for leaf in leaves(result) if used and leaf.dtype != torch.bool]
        return result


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
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)
