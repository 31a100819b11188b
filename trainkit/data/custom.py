"""The user's own torch Dataset, streamed by worker processes."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from trainkit.data import depth, summary
from trainkit.data.arrays import as_targets, describe_targets
from trainkit.data.assemble import missing_splits
from trainkit.data.dataset import Data, Pair, Split, fingerprint
from trainkit.data.decode import GREY_MODES, pixels
from trainkit.data.description import Description
from trainkit.data.idx import MAX_UNPACKED_BYTES
from trainkit.data.loading import ROWS_IN_REQUEST, Loader
from trainkit.data.preprocess import moments
from trainkit.data.seeds import derive, seed_globals
from trainkit.data.splits import SPLIT_NAMES, Splitter
from trainkit.errors import Mistake

SAMPLE_ROWS = 64
MAX_STREAM_ROWS = 10_000_000


def as_pair(item: Any, name: str, ranges: depth.Ranges) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise Mistake(f"{name} must give (input, target) pairs, but gives a {type(item).__name__}.")
    x, y = item
    if isinstance(x, Image.Image):
        x = pixels(x, (1 if x.mode in GREY_MODES else 3, x.height, x.width), ranges)
    x, y = (part.detach().numpy() if isinstance(part, Tensor) else np.asarray(part) for part in (x, y))
    if x.dtype.kind not in "biuf":
        raise Mistake(f"{name} must give tensors, arrays or images as inputs, but gives a {type(item[0]).__name__}.")
    return np.atleast_1d(x), y


class Rows(Dataset[Any]):
    """Whole batches of a Dataset. Each row is seeded by itself, so its worker and its batch make no difference."""

    def __init__(self, dataset: Any, name: str, ranges: depth.Ranges) -> None:
        self.dataset, self.name, self.ranges = dataset, name, ranges

    def __getitem__(self, request: Any) -> Any:
        seed, rows = request
        try:
            pairs = []
            for row in rows:
                seed_globals(derive(seed, row))
                pairs.append(as_pair(self.dataset[row], self.name, self.ranges))
            if len(shapes := {(x.shape, y.shape) for x, y in pairs}) > 1:
                raise Mistake(f"{self.name} gives items of different shapes: {sorted(shapes)[:2]}. Resize or pad them.")
        except Mistake as mistake:
            return mistake  # a worker's exception would come back wrapped in its traceback
        return torch.from_numpy(np.stack([x for x, _ in pairs])), np.stack([y for _, y in pairs])

    def loader(self, workers: int = 0) -> Loader:
        return Loader(self, self.name, workers)


@dataclass
class Streamed(Split):
    """`x` is the Rows. `y` is what the targets were when first read; each read takes them afresh with their inputs."""

    description: Description
    loader: Loader  # its own, since validation may come in the middle of an epoch

    def read(self, indices: Iterable[Tensor], seed: int = 0) -> Iterator[Pair]:
        batches = [self.rows[index].tolist() for index in indices]
        # In pieces, so that all workers have a share even where one chunk is the whole epoch.
        pieces = [[rows[n : n + ROWS_IN_REQUEST] for n in range(0, len(rows), ROWS_IN_REQUEST)] for rows in batches]
        stream = self.loader(seed, list(itertools.chain(*pieces)))
        for rows in pieces:
            if not rows:
                yield torch.empty(0, *self.description.raw_shape), self.y[:0]
                continue
            xs, ys = zip(*itertools.islice(stream, len(rows)))
            for shape in (list(x.shape[1:]) for x in xs):
                if shape != self.description.raw_shape:
                    raise Mistake(f"{self.x.name} gives inputs of shape {shape} and {self.description.raw_shape}.")
            yield torch.cat(xs), torch.from_numpy(as_targets(self.description, np.concatenate(ys), self.x.name))


class Spooled:
    """An IterableDataset read once into a temporary file, so that it can be split, shuffled and resumed."""

    def __init__(self, dataset: Iterable[Any], name: str, ranges: depth.Ranges) -> None:
        pairs = (as_pair(item, name, ranges) for item in dataset)
        self.targets: list[np.ndarray] = []
        with tempfile.TemporaryFile() as file:
            first = next(pairs, None)
            if first is None:
                raise Mistake(f"{name} gives no items.")
            for x, y in itertools.chain([first], pairs):
                if x.shape != first[0].shape or y.shape != first[1].shape:
                    raise Mistake(f"{name} gives items of different shapes. Resize or pad them.")
                if not np.can_cast(x.dtype, first[0].dtype, "same_kind"):
                    raise Mistake(f"{name} gives inputs of types {first[0].dtype} and {x.dtype}. Make them all alike.")
                if file.tell() > MAX_UNPACKED_BYTES or len(self.targets) >= MAX_STREAM_ROWS:
                    raise Mistake(
                        f"{name} gives over {MAX_STREAM_ROWS:,} items or {MAX_UNPACKED_BYTES >> 30} GiB. "
                        "Make it map-style."
                    )
                file.write(x.astype(first[0].dtype).tobytes())
                self.targets.append(y)
            file.flush()
            self.x = np.memmap(file, first[0].dtype, "r", shape=(len(self.targets), *first[0].shape))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self.x[row], self.targets[row]


def spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, SAMPLE_ROWS), dtype=int)).tolist()


def pixel_ranges(items: Iterable[Any]) -> dict[str, list[float]]:
    """Reads no further than the first item unless that has an image."""
    inputs: Iterator[Any] = (item[0] if isinstance(item, tuple | list) and item else None for item in items)
    return depth.fit(map(depth.extremes, itertools.takewhile(lambda x: isinstance(x, Image.Image), inputs)))


def scan(rows: Rows, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """A sample of the inputs, and every target: from `.targets` if that matches the items, else by reading all."""
    count = len(rows.dataset)
    if not count:
        raise Mistake(f"{rows.name} has no items.")
    picked = spread(count)
    x, y = next(rows.loader()(0, [picked]))
    listed = np.asarray(getattr(rows.dataset, "targets", ()))
    if listed.shape[:1] == (count,) and np.array_equal(listed[picked], y):
        return x.numpy(), listed
    batches = [list(range(start, min(start + SAMPLE_ROWS, count))) for start in range(0, count, SAMPLE_ROWS)]
    return x.numpy(), np.concatenate([y for _, y in rows.loader(workers)(0, batches)])


def from_dataset(name: str, found: Any, splitter: Splitter, task: str | None, workers: int) -> Data:
    """`found` is a Dataset, or a mapping from train, val and test to Datasets."""
    sources, ranges = {}, dict(splitter.kept.description.ranges) if splitter.kept else {}
    for key, dataset in (found if isinstance(found, Mapping) else {"train": found}).items():
        if isinstance(dataset, IterableDataset):
            items = iter(dataset)
            first = list(itertools.islice(items, SAMPLE_ROWS))
            ranges |= pixel_ranges(first) | ranges
            dataset = Spooled(itertools.chain(first, items), name, ranges)
        if key not in SPLIT_NAMES or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise Mistake(f"{name} must give a Dataset with a length, or a dict of them named train, val and test.")
        sources[SPLIT_NAMES[key]] = Rows(dataset, name, ranges)
    if "train" not in sources:
        raise Mistake(f"{name} gives no Dataset named train.")
    train = sources["train"].dataset
    ranges |= pixel_ranges(train[row] for row in spread(len(train))) | ranges
    scans = {split: scan(rows, workers) for split, rows in sources.items()}
    sample = scans["train"][0]
    description = Description("custom", list(sample.shape[1:]), sample.dtype.name, ranges=ranges)
    describe_targets(description, [y for _, y in scans.values()], task)
    ys = {split: as_targets(description, y, name) for split, (_, y) in scans.items()}

    count, held_out, labels = len(ys["train"]), missing_splits(sources), ys["train"] if description.classes else None
    cut = splitter.kept.cut(count, held_out) if splitter.kept else splitter.split(count, held_out, labels)
    owners = {split: ("train", index) for split, index in cut.items()}
    owners |= {split: (split, np.arange(len(ys[split]))) for split in sources if split != "train"}
    if not description.classes:
        description.target_center, description.target_scale = moments(ys["train"], cut["train"])
    if sample.dtype == np.uint8:  # raw pixels. Anything else is taken as the Dataset has prepared it.
        some = cut["train"][:: len(cut["train"]) // 512 + 1]
        x = next(sources["train"].loader()(0, [some.tolist()]))[0].numpy()
        description.center, description.scale = moments(x, np.arange(len(x)))
    splits: dict[str, Split] = {
        split: Streamed(
            sources[owner],
            torch.from_numpy(ys[owner]),
            torch.from_numpy(index),
            description,
            sources[owner].loader(workers),
        )
        for split in ("train", "val", "test")
        if split in owners
        for owner, index in [owners[split]]
    }
    content = fingerprint(description.classes, *(x for x, _ in scans.values()), *ys.values(), *cut.values())
    data = Data(name, description, splits, content)
    return replace(data, report=summary.of_target(data, "y", inferred=task is None))
