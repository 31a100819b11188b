"""How the training rows reach the native steps."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.data.batches import Batches
from trainkit.data.fields import array, columns
from trainkit.engines.fast.native.conv import Image
from trainkit.engines.fast.native.inputs import Encode, Standardise, Table
from trainkit.engines.fast.native.layers import Layer
from trainkit.engines.fast.native.program import Program
from trainkit.engines.fast.native.values import TYPES
from trainkit.tasks import Task

ROWS_FOR_A_THREAD = 20_000
MOST_TARGETS = 1 << 26  # values to keep an encoded copy of


class Feed:
    """Natively, from the split's own tensor. Rows on disk, or of a kind that has no piece, are prepared in Python."""

    def __init__(self, task: Task, batches: Batches) -> None:
        field: Any = task.description.inputs
        self.batches, split = batches, batches.split
        held = isinstance(split.x, Tensor) and split.x.dtype in TYPES and split.x.is_contiguous()
        pieces = _preprocessing(task) if held and split.y.numel() <= MOST_TARGETS else None
        self.is_native = pieces is not None
        self.layers, self.tensors = pieces or ((), [])
        targets = task.encode(split.y if self.is_native else split.y[:1]).contiguous()
        self.y = Table(targets[0].numel(), targets.dtype)
        self.x = Table(math.prod(field.shape), task.dtype)
        self.epoch: int | None = None
        self.coming: Future[dict[str, Any]] | None = None
        self.helper = ThreadPoolExecutor(1)
        self.arrays = {"x": split.x, "y": targets}
        if self.is_native:
            self.x = Table(split.x[0].numel(), split.x.dtype, Image(*field.raw_shape) if batches.augment else None)

    def turn_to(self, program: Program, epoch: int, edges: np.ndarray, spare_core: bool) -> None:
        """Shuffling takes as long as a tiny model's epoch, so a spare core does the next one's meanwhile."""
        if self.epoch == epoch or (self.epoch is not None and not self.batches.varies):
            return
        coming = self.coming if self.epoch == epoch - 1 else None
        self.start(program, coming.result() if coming else self._shuffled(epoch), edges)
        early = spare_core and len(self.batches.split) >= ROWS_FOR_A_THREAD
        self.epoch, self.coming = epoch, self.helper.submit(self._shuffled, epoch + 1) if early else None

    def _shuffled(self, epoch: int) -> dict[str, Any]:
        return self.arranged(*self.batches.order(epoch))

    def arranged(self, order: Tensor, draws: Tensor | None) -> dict[str, Any]:
        if not self.is_native:
            return {"order": order, "draws": draws}
        index = order.numpy()  # NumPy's indexing wakes no threads
        rows = self.batches.split.rows.numpy().take(index)
        return {"order": rows, "draws": None if draws is None else draws.numpy()[index], "ordered": len(rows)}

    def start(self, program: Program, arranged: dict[str, Any], edges: np.ndarray) -> None:
        """`edges` say where each step starts in the order, and where the last ends."""
        self.order, self.draws, self.edges = arranged["order"], arranged["draws"], edges
        if self.is_native:
            program.give(**self.arrays, **arranged, edges=edges)

    def at(self, program: Program, position: int, steps: int) -> None:
        if self.is_native:
            program.give(position=position, steps=steps)
            return
        edges = self.edges[position : position + steps + 1]
        index = self.order[edges[0] : edges[-1]]
        x, y = self.batches.prepared(index, self.draws)
        program.give(x=x.contiguous(), y=y.contiguous(), order=np.arange(len(index)), ordered=len(index))
        program.give(edges=edges - edges[0], position=0, steps=steps)

    def most_steps(self) -> float:
        return math.inf if self.is_native else self.batches.steps_per_chunk


def _preprocessing(task: Task) -> tuple[tuple[Layer, ...], list[Tensor]] | None:
    module: Any = task.preprocess
    if type(module) not in (array.Standardise, columns.Encode) or module.center.dtype != task.dtype:
        return None
    shape, scaling = module.field.raw_shape, [module.center, module.scale]
    size, count = math.prod(shape), module.center.numel()
    if type(module) is columns.Encode:
        lines, gaps, hot, large = map(len, (module.lines, module.gaps, module.hot_code, module.large))
        layer = Encode(size, count, lines, gaps, hot, module.field.in_blocks, large, columns.CLIP, columns.FARTHEST)
        return (layer,), list(module.buffers())
    if not count:
        return None if module.pad else ((), [])
    image = replace(Image(*shape), pad=(module.pad,) * 2) if module.field.IS_IMAGE else Image(size, 1, 1)
    return ((Standardise(size, image),), scaling) if image.channels == count else None
