"""Tries one batch before any run exists, so that shapes that do not fit cost nothing."""

import re
import traceback

import torch

from trainkit.errors import Mistake
from trainkit.training.setup import Setup

# torch has no exception class for a wrong shape, only these phrases.
SHAPE_TROUBLE = re.compile(
    r"shapes cannot be multiplied|to have \d+ channels|is invalid for input of size|size mismatch|must match the size"
    r"|Kernel size can't be greater|Output size is too small|[Ee]xpected \dD|should contain \d+ elements"
    r"|Dimension out of range|normalized_shape|must be equal to input_size|Sizes of tensors must match"
)


def probe(setup: Setup, rows: int) -> float:
    """Runs forward and backward on the first `rows` training rows, and returns the loss. It changes no weight."""
    predictor, model, split = setup.predictor, setup.model, setup.data.splits["train"]
    x, y = predictor.prepare(*next(split.read([torch.arange(min(rows, len(split)))])))
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not torch.nn.parameter.is_lazy(buffer)]
    try:
        with predictor.autocast():
            output = model(x)
    except (RuntimeError, ValueError, IndexError) as error:
        if "more than 1 value per channel" in str(error):
            raise Mistake("the model has batch norm, which needs two rows or more. Raise batch_size.") from None
        if not SHAPE_TROUBLE.search(str(error)):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "-packages" not in frame.filename]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise Mistake(
            f"the model does not fit inputs of shape {tuple(x.shape)}{where}: {error}. "
            "A constructor that takes in_shape or in_features is given the data's sizes."
        ) from None
    if unused := [name for name, p in model.named_parameters() if torch.nn.parameter.is_lazy(p)]:
        raise Mistake(
            f"the model's lazy layer {unused[0].rpartition('.')[0]} is never called, and so has no size. Remove it."
        )
    loss = predictor.objective(output, y)
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise Mistake(f"loss '{predictor.objective.name}' must give one number for a batch, as reduction=mean does.")
    if not loss.requires_grad:
        raise Mistake("the loss depends on no parameter of the model, so there is nothing to train.")
    loss.backward()
    model.zero_grad()
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)
    return loss.item()
