"""Which rows train, validate and test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainkit.errors import Mistake, counted

# What people call their own splits.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "val")
SMALL_DATA = 1000  # below this many rows, 10% is too few to tell one epoch from another
FEWEST_DISTINCT_ROWS = 30


@dataclass(frozen=True)
class Splitter:
    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0

    def split(
        self,
        count: int,
        held_out: tuple[str, ...] = ("val", "test"),
        labels: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        in_order: bool = False,
    ) -> dict[str, np.ndarray]:
        """Row numbers for train and for each `held_out` split that gets any.

        Each class in `labels` is shared out in proportion, and keeps a row in train. Rows of one group stay together.
        With `in_order`, the groups with the highest values are held out, the very highest for the test.
        """
        default = 0.15 if count < SMALL_DATA else 0.1
        given = {"test": self.test_size, "val": self.val_size}
        shares = {name: default if share is None else share for name, share in given.items() if name in held_out}
        if sum(shares.values()) >= 1:
            raise Mistake("data.val_size and data.test_size leave no rows to train on. Lower them.")
        first = group_of = np.arange(count)
        sizes = np.ones(count, int)
        if groups is not None:
            _, first, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
        random = np.random.default_rng(self.split_seed)
        order = np.arange(len(sizes))[::-1] if in_order else random.permutation(len(sizes))
        strata = np.zeros(len(sizes), int) if labels is None or in_order else labels[first]
        order = _interleave(order, strata, sizes, random)

        owner = np.zeros(len(sizes), np.int8)  # 0 is train
        for code, (name, share) in enumerate(shares.items(), 1):
            if share > 0 and len(order) == 0:
                raise Mistake(f"{count} rows are too few for a {name} split. Add data, or set data.{name}_size=0.")
            middles = np.cumsum(sizes[order]) - sizes[order] / 2
            taken = max(1, int(np.searchsorted(middles, share * count))) if share > 0 else 0
            owner[order[:taken]], order = code, order[taken:]
        found = {name: np.flatnonzero(owner[group_of] == code) for code, name in enumerate(["train", *shares])}
        return {name: found[name] for name in ("train", "val", "test") if len(found.get(name, ()))}


def twins(columns: Sequence[np.ndarray]) -> tuple[np.ndarray | None, list[str]]:
    """Groups that keep equal rows in one split, if any are equal; and what to tell the user."""
    digest = np.zeros(1, np.uint64)
    for count, column in enumerate(columns, 1):
        digest = (digest ^ (column + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
        if count in (4, len(columns)) and np.diff(np.sort(digest)).all():  # a few columns often tell all rows apart
            return None, []
    _, first, inverse = np.unique(digest, return_index=True, return_inverse=True)
    if len(first) < FEWEST_DISTINCT_ROWS and 2 * len(first) < len(digest):
        return None, [f"only {len(first)} rows differ, so repeats count as separate observations"]
    return first[inverse], [f"{counted(len(digest) - len(first), 'duplicate row')}, each kept in its twin's split"]


def _interleave(order: np.ndarray, strata: np.ndarray, sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Reorders groups so that any stretch has each stratum in proportion, and leaves out the last of each stratum."""
    order = order[np.argsort(strata[order], kind="stable")]
    kept, places = [], []
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        ends = np.cumsum(sizes[members])
        kept.append(members[:-1])
        places.append(((ends - sizes[members] * random.uniform(0.25, 0.75)) / ends[-1])[:-1])
    return np.concatenate(kept)[np.argsort(np.concatenate(places), kind="stable")]
