"""The user's own torch Dataset."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from trainkit.data import depth, fields, targets
from trainkit.data.assemble import missing_splits
from trainkit.data.dataset import Data, Split, in_order
from trainkit.data.description import Description
from trainkit.data.fields import Anything, Input, Target, Unread
from trainkit.data.nested import leaves
from trainkit.data.rows import fingerprint
from trainkit.data.splits import SPLIT_NAMES, Splitter
from trainkit.data.spooled import Spooled
from trainkit.data.streamed import Collate, Collated, Default, Rows, Stack, Stacked, separate
from trainkit.data.targets import Purpose
from trainkit.errors import Mistake

SAMPLE_ROWS = 64
MOST_MASKS_READ = 20_000  # to count the classes of targets that are too large to keep


def from_dataset(
    name: str, found: Any, splitter: Splitter, purpose: Purpose, workers: int, collate: Collate | None
) -> Data:
    """`found` is a Dataset, or a mapping from train, val and test to Datasets."""
    datasets = _datasets(name, found)
    train, inferred = datasets["train"], not purpose.task
    stacked = not (purpose.untouched or collate) and Stack.suits(train[0])
    ranges = _pixel_ranges(train, splitter) if stacked else {}
    collate = collate or (Stack(name, ranges) if stacked else Default(name))
    sources = {split: Rows(dataset, name, collate) for split, dataset in datasets.items()}
    workers *= not isinstance(train, Spooled)
    samples = {split: next(rows.loader()(0, [_spread(len(rows.dataset))])) for split, rows in sources.items()}
    if purpose.untouched:
        inputs: Input = Anything.of(samples["train"], untouched=True)
        target: Target = Unread()
        ys: dict[str, np.ndarray] = {}
    else:
        pairs = {split: separate(batch, name) for split, batch in samples.items()}
        x = pairs["train"][0]
        if isinstance(samples["train"], Mapping):
            _refuse_copying(name, *pairs["train"])
        inputs = _stacked_field(x, ranges) if stacked else Anything.of(x, untouched=False)
        target, ys = _read_targets(sources, pairs, inputs, purpose.as_stored(splitter), workers)
        samples = {split: x if ys else (x, torch.from_numpy(y)) for split, (x, y) in pairs.items()}

    count, held_out = len(train), missing_splits(sources)
    if splitter.kept:
        cut = splitter.kept.cut(count, held_out)
    else:
        cut = splitter.split(count, held_out, target.strata(ys["train"]) if ys else None)
    cut, notes = splitter.as_inherited(cut, ys["train"]) if ys and not splitter.kept else (cut, [])
    if ys:
        target.fit(ys["train"], cut["train"])
    if stacked and inputs.raw_dtype == "uint8":  # raw pixels. Anything else is taken as the Dataset has prepared it.
        some = cut["train"][:: len(cut["train"]) // 512 + 1]
        inputs.fit(next(sources["train"].loader()(0, [some.tolist()]))[0].numpy(), np.arange(len(some)))
    owners = {split: ("train", index) for split, index in cut.items()}
    owners |= {split: (split, np.arange(len(rows.dataset))) for split, rows in sources.items() if split != "train"}

    def split_of(owner: str, index: np.ndarray) -> Split:
        y, rows = torch.from_numpy(ys[owner]) if ys else None, sources[owner]
        return (Stacked if stacked else Collated)(
            rows, y, torch.from_numpy(index), inputs, target, rows.loader(workers)
        )

    splits = in_order({split: split_of(*owner) for split, owner in owners.items()})
    seen = (leaf.detach().to_dense().flatten().view(torch.uint8).numpy() for leaf in leaves(list(samples.values())))
    lengths = [] if ys else [len(dataset) for dataset in datasets.values()]
    content = fingerprint(target.classes, *seen, *lengths, *ys.values(), *cut.values())
    data = Data(name, Description("custom", inputs, target), splits, content)
    return replace(data, report=[*notes, *data.summary("y", inferred)])


def _datasets(name: str, found: Any) -> dict[str, Any]:
    datasets = {}
    for key, dataset in (found if isinstance(found, Mapping) else {"train": found}).items():
        if isinstance(dataset, IterableDataset):
            dataset = Spooled(dataset, name)
        if key not in SPLIT_NAMES or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise Mistake(f"{name} must give a Dataset with a length, or a dict of them named train, val and test.")
        if not len(dataset):
            raise Mistake(f"{name} has no items.")
        datasets[SPLIT_NAMES[key]] = dataset
    if "train" not in datasets:
        raise Mistake(f"{name} gives no Dataset named train.")
    return datasets


def _refuse_copying(name: str, x: Any, y: np.ndarray) -> None:
    tokens = [leaf.numpy() for leaf in leaves(x) if leaf.shape == y.shape and not leaf.is_floating_point()]
    if y.ndim == 2 and y.max() > 1 and any(((each == y) | (y < 0)).all() for each in tokens):
        raise Mistake(
            f"the labels of {name} repeat its inputs, so a built-in loss would teach the model to copy them. "
            "If the model shifts them itself, write a compute_loss that gives model(**batch).loss."
        )


def _spread(count: int, most: int = SAMPLE_ROWS) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most), dtype=int)).tolist()


def _pixel_ranges(dataset: Any, splitter: Splitter) -> dict[str, list[float]]:
    """Reads no further than the first item unless that has an image."""
    inputs = (dataset[row][0] for row in _spread(len(dataset)))
    found = depth.fit(map(depth.extremes, itertools.takewhile(lambda x: isinstance(x, Image.Image), inputs)))
    return found | getattr(splitter.kept and splitter.kept.description.inputs, "ranges", {})


def _stacked_field(x: torch.Tensor, ranges: dict[str, list[float]]) -> Input:
    shape, dtype = list(x.shape[1:]), x.numpy().dtype.name
    return (
        fields.Image(shape, dtype, ranges=ranges)
        if len(shape) == 3
        else fields.Array(shape, dtype, whole=dtype == "uint8")
    )


def _read_targets(
    sources: dict[str, Rows], samples: dict[str, tuple[Any, np.ndarray]], inputs: Input, purpose: Purpose, workers: int
) -> tuple[Target, dict[str, np.ndarray]]:
    """Their field, and each source's encoded targets. Those with a class for each position are not kept."""

    def read(rows: Rows, which: Any) -> Iterator[np.ndarray]:
        batches = [list(which[start : start + SAMPLE_ROWS]) for start in range(0, len(which), SAMPLE_ROWS)]
        return (separate(batch, rows.name)[1] for batch in rows.loader(workers)(0, batches))

    def every(rows: Rows, sample: np.ndarray) -> np.ndarray:
        """From `.targets` if that matches the items, else by reading them all."""
        count, listed = len(rows.dataset), np.asarray(getattr(rows.dataset, "targets", ()))
        if listed.shape[:1] == (count,) and np.array_equal(listed[_spread(count)], sample):
            return listed
        parts = list(read(rows, range(count)))
        if len(shapes := {part.shape[1:] for part in parts}) > 1 or sum(map(len, parts)) != count:
            raise Mistake(
                f"{rows.name} gives targets of shapes {sorted(shapes)[:2]} that are not class indices, or not one "
                "for each row. Write a compute_loss for them."
            )
        return np.concatenate(parts)

    train, sample = sources["train"], samples["train"][1]
    singles = train.loader()(0, [[row] for row in _spread(len(train.dataset), 8)])
    ragged = not inputs.IS_TENSOR and any(separate(one, train.name)[1].shape[1:] != sample.shape[1:] for one in singles)
    if targets.has_positions(sample, inputs, purpose, ragged):
        found = (
            np.unique(y) for rows in sources.values() for y in read(rows, _spread(len(rows.dataset), MOST_MASKS_READ))
        )
        return targets.positions(np.unique(np.concatenate(list(found))), sample, purpose), {}
    ys = {split: every(rows, samples[split][1]) for split, rows in sources.items()}
    target = targets.describe(list(ys.values()), inputs, purpose)
    return target, {split: target.encode(y, train.name) for split, y in ys.items()}
