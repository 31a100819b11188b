"""Splits of a user's own Dataset, which is read anew for every batch."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from trainkit.data import depth
from trainkit.data.dataset import Pair, Split
from trainkit.data.decode import GREY_MODES, pixels
from trainkit.data.fields import Input, Target
from trainkit.data.fields.array import as_array
from trainkit.data.loading import Loader
from trainkit.data.seeds import derive, seed_globals
from trainkit.errors import Mistake, listing

ROWS_IN_REQUEST = 256
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
Collate = Callable[[list[Any]], Any]


class Rows(Dataset[Any]):
    """Whole batches of a Dataset. What a row draws at random depends on neither its worker nor its batch."""

    def __init__(self, dataset: Any, name: str, collate: Collate) -> None:
        self.dataset, self.name, self.collate = dataset, name, collate
        self.draws = False  # whether an item has drawn a random number yet

    def __getitem__(self, request: Any) -> Any:
        seed, rows = request
        try:
            if type(self.dataset) is TensorDataset and isinstance(self.collate, Stack | Default):
                return self.collate.of_tensors(self.dataset[torch.tensor(rows)])
            return self.collate(self._items(seed, rows))
        except Mistake as mistake:
            return mistake  # a worker's exception would come back wrapped in its traceback

    def _items(self, seed: int, rows: list[int]) -> list[Any]:
        """Seeding each row takes longer than most rows do, so that waits until one is seen to need it."""
        for_collate = derive(seed, rows[0], -1)
        if not self.draws:
            before = _generators(for_collate)
            items = [self.dataset[row] for row in rows]
            self.draws = _generators() != before
        if self.draws:
            items = []
            for row in rows:
                seed_globals(derive(seed, row))
                items.append(self.dataset[row])
            seed_globals(for_collate)
        return items

    def loader(self, workers: int = 0) -> Loader:
        return Loader(self, self.name, workers)


def _generators(seed: int | None = None) -> tuple[Any, ...]:
    if seed is not None:
        seed_globals(seed)
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), numpy[1].tobytes(), numpy[2:], random.getstate()


@dataclass
class Stack:
    """Collates (input, target) pairs of fixed shapes: a tensor of inputs, and an array of targets."""

    name: str
    ranges: depth.Ranges

    @staticmethod
    def suits(item: Any) -> bool:
        if not isinstance(item, tuple | list) or len(item) != 2 or isinstance(item[0], Mapping):
            return False
        return not isinstance(item[0], tuple | list) or not any(
            isinstance(part, Mapping | str) or getattr(part, "ndim", 0) for part in item[0]
        )

    def __call__(self, items: list[Any]) -> tuple[Tensor, np.ndarray]:
        pairs = list(map(self._pair, items))
        if len(shapes := {(x.shape, y.shape) for x, y in pairs}) > 1:
            raise Mistake(
                f"{self.name} gives items of different shapes: {sorted(shapes)[:2]}. "
                "Resize them, or pad each batch with data.collate=file.function."
            )
        return torch.from_numpy(np.stack([x for x, _ in pairs])), np.stack([y for _, y in pairs])

    def of_tensors(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, np.ndarray]:
        x, y = (tensor.detach() for tensor in tensors)
        return x if x.ndim > 1 else x[:, None], y.numpy()

    def _pair(self, item: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise Mistake(f"{self.name} must give (input, target) pairs, but gives a {type(item).__name__}.")
        x, y = item
        if isinstance(x, Image.Image):
            x = pixels(x, (1 if x.mode in GREY_MODES else 3, x.height, x.width), self.ranges)
        x, y = (part.detach().numpy() if isinstance(part, Tensor) else np.asarray(part) for part in (x, y))
        if x.dtype.kind not in "biuf":
            raise Mistake(
                f"{self.name} must give tensors, arrays or images as inputs, but gives a {type(item[0]).__name__}. "
                "For anything else, set data.collate=file.function."
            )
        return np.atleast_1d(x), y


@dataclass
class Default:
    """Collates as a DataLoader does."""

    name: str

    def __call__(self, items: list[Any]) -> Any:
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise Mistake(
                f"the items of {self.name} cannot be stacked: {error}. Set data.collate=file.function to do that."
            ) from None

    def of_tensors(self, tensors: tuple[Tensor, ...]) -> Any:
        return list(tensors)


def separate(batch: Any, name: str) -> tuple[Any, np.ndarray]:
    """A batch as inputs and targets."""
    if isinstance(batch, Mapping) and len(keys := [key for key in TARGET_KEYS if key in batch]) == 1:
        inputs = {key: value for key, value in batch.items() if key != keys[0]}
        batch = inputs if len(inputs) > 1 else next(iter(inputs.values()), None), batch[keys[0]]
    if not isinstance(batch, tuple | list) or len(batch) != 2 or isinstance(batch[1], Mapping):
        found = f"the keys {listing(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        found = f"{len(batch)} things" if isinstance(batch, tuple | list) and len(batch) != 2 else found
        raise Mistake(
            f"{name} gives {found} for each row. A built-in loss needs (input, target), ((a, b), target), or a dict "
            "with 'labels' or 'target'. For anything else, write a compute_loss."
        )
    if isinstance(batch[1], list) and all(map(torch.is_tensor, batch[1])) and len(batch[1]) > 1:
        raise Mistake(f"{name} gives several targets for each row. Stack them in one tensor, or write a compute_loss.")
    return batch[0], as_array(batch[1])


@dataclass
class Collated(Split):
    """`x` is the Rows. `y` is what the targets were when first read; each read takes them afresh with their inputs."""

    inputs: Input
    target: Target
    loader: Loader  # its own, since validation may come in the middle of an epoch

    JOINS = False

    def read(self, indices: Iterable[Tensor], seed: int = 0) -> Iterator[Pair]:
        for batch in self.loader(seed, [self.rows[index].tolist() for index in indices]):
            yield self._encoded(*separate(batch, self.x.name)) if self.target.TASK else (batch, None)

    def of_rows(self, rows: Tensor) -> Split:
        return replace(self, rows=rows, edges=(), loader=self.x.loader(min(self.loader.workers, 1)))  # one of many

    def relabelled(self, target: Target, codes: Tensor | None) -> Split:
        return replace(self, y=super().relabelled(target, codes).y, target=target)

    def _encoded(self, x: Any, y: np.ndarray) -> Pair:
        return x, torch.from_numpy(self.target.encode(y, self.x.name))


class Stacked(Collated):
    """Of pairs with fixed shapes."""

    JOINS = True

    def read(self, indices: Iterable[Tensor], seed: int = 0) -> Iterator[Pair]:
        # In pieces, so that all workers have a share even where one chunk is the whole epoch.
        pieces = [self.rows[index].split(ROWS_IN_REQUEST) for index in indices]
        stream = self.loader(seed, [rows.tolist() for rows in itertools.chain(*pieces)])
        for rows in pieces:
            xs, ys = zip(*itertools.islice(stream, len(rows)))
            yield self._encoded(torch.cat(list(map(self._checked, xs))), np.concatenate(ys))

    def _checked(self, x: Tensor) -> Tensor:
        shape, dtype = self.inputs.raw_shape, getattr(torch, self.inputs.raw_dtype)
        if list(x.shape[1:]) != shape:
            raise Mistake(f"{self.x.name} gives inputs of shape {list(x.shape[1:])} and {shape}.")
        if not torch.can_cast(x.dtype, dtype):
            raise Mistake(f"{self.x.name} gives inputs of types {dtype} and {x.dtype}. Make them all alike.")
        return x.to(dtype)
