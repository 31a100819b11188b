"""Which rows train, validate and test."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainkit.data import folds
from trainkit.data.description import Description
from trainkit.data.rows import fingerprint
from trainkit.errors import Mistake, counted

# What people call their own splits.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "val")
SMALL_DATA = 1000  # below this many rows, 10% is too few to tell one epoch from another
ALWAYS_TOGETHER = 4  # copies, however small the data
DRAWS, CLOSE_ENOUGH = 30, 0.02  # tries at a split with copies, and the share of its rows that may be of the wrong class
INHERITED = "the rows of the run in init= keep their splits and folds"
Rows = dict[str, np.ndarray]  # row numbers, by split. With folds, those stand in for val, and train has them all.


@dataclass(frozen=True)
class Kept:
    """What a stored run keeps of its data. With it the data is read as that run read it, whatever the rules are now."""

    description: Description
    rows: Rows | None  # None puts all in train
    fingerprint: str
    refusal: str  # what to say if the data is not the same

    def cut(self, count: int, held_out: tuple[str, ...]) -> Rows:
        """The rows of the splits that were cut from the source's train."""
        rows = {name: index for name, index in (self.rows or {}).items() if name in held_out or _is_cut(name)}
        if any(index.max() >= count for index in rows.values()):
            raise Mistake(self.refusal)
        return rows or {"train": np.arange(count)}


@dataclass(frozen=True)
class Inherited:
    """The rows of the run that init= names. Dealt anew, many that it trained on would be held out."""

    rows: Rows
    targets: list[Any]  # `mark` of its source's targets

    @staticmethod
    def mark(y: np.ndarray) -> list[Any]:
        """The targets, in their order, tell a table again whichever of its columns are used."""
        return [len(y), fingerprint(y)]

    def applied(self, rows: Rows, y: np.ndarray) -> Rows | None:
        """Its rows where they were, and any that were added after them as in `rows`. None if this is other data."""
        count, theirs = self.targets[0], dict(self.rows)
        if "val" in rows and f"{folds.FOLD}0" in theirs:  # one model, from the first member
            theirs["val"] = theirs[f"{folds.FOLD}0"]
            theirs["train"] = np.setdiff1d(theirs["train"], theirs["val"])
        if self.mark(y[:count]) != self.targets or not rows.keys() <= theirs.keys():
            return None
        found = {name: np.append(theirs[name], index[index >= count]) for name, index in rows.items()}
        # The first fold has to stay the smallest, so it hands on its new rows where it would not be.
        first, *others = [name for name in found if name.startswith(folds.FOLD)] or [""]
        while others and len(found[first]) > len(found[smallest := min(others, key=lambda name: len(found[name]))]):
            found[first], found[smallest] = found[first][:-1], np.append(found[smallest], found[first][-1])
        return found


@dataclass(frozen=True)
class Splitter:
    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0
    folds: int | None = 1  # None: as many as the rows can afford
    kept: Kept | None = None  # a reader takes its rows from this, if there is one
    inherited: Inherited | None = None

    def as_inherited(self, rows: Rows, y: np.ndarray) -> tuple[Rows, list[str]]:
        """For a split that was drawn at random; with a note if it has changed."""
        if not (found := self.inherited and self.inherited.applied(rows, y)):
            return rows, []
        return found, [INHERITED]

    def shares(self, count: int, held_out: tuple[str, ...]) -> dict[str, float]:
        default = 0.15 if count < SMALL_DATA else 0.1
        given = {"test": self.test_size, "val": self.val_size}
        return {name: default if share is None else share for name, share in given.items() if name in held_out}

    def split(
        self,
        count: int,
        held_out: tuple[str, ...] = ("val", "test"),
        labels: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        in_order: bool = False,
    ) -> Rows:
        """Row numbers for train and for each `held_out` split that gets any.

        Each class in `labels` is shared out in proportion, and keeps a row in train. Rows of one group stay together.
        With `in_order`, the groups with the highest values are held out, the very highest for the test.
        """
        rows = self._cut(count, held_out, labels, groups, in_order)
        return rows if in_order else self._folded(rows, held_out, labels, groups)

    def _folded(
        self, rows: Rows, held_out: tuple[str, ...], labels: np.ndarray | None, groups: np.ndarray | None
    ) -> Rows:
        """The test split stays as it is. Members share a validation split that the user has made or sized."""
        if self.folds == 1 or "val" not in held_out or self.val_size is not None:
            return rows
        pool = np.sort(np.concatenate([rows["train"], rows["val"]]))
        count = self.folds or min(folds.afforded(len(pool)), len(pool if groups is None else np.unique(groups[pool])))
        if count == 1:
            return rows
        rest = {name: index for name, index in rows.items() if name == "test"}
        return {"train": pool} | rest | folds.deal(pool, count, labels, groups, self.split_seed)

    def _cut(
        self,
        count: int,
        held_out: tuple[str, ...],
        labels: np.ndarray | None,
        groups: np.ndarray | None = None,
        in_order: bool = False,
    ) -> Rows:
        shares = self.shares(count, held_out)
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

    def at_random(
        self, count: int, held_out: tuple[str, ...], labels: np.ndarray | None, copies: np.ndarray | None
    ) -> tuple[Rows, list[str]]:
        """A split that keeps `copies` together, yet has the sizes and class shares of one that does not; and notes."""
        rows, small = self._cut(count, held_out, labels), self.small_groups(copies, held_out)
        if copies is None or small is None or len(rows) == 1:
            return self._folded(rows, held_out, labels, None), []
        notes = []
        if together := int(np.sum(small != np.arange(count))):
            notes.append(f"{counted(together, 'duplicate row')}, each kept in its twin's split")
        if apart := int(np.sum(small != copies)):
            notes.append(
                f"{counted(apart, 'row')} in repeats too large to keep together count as separate observations. "
                "If they are copies, as after oversampling, the scores are too good: remove them"
            )
        classes, best = np.zeros(count, int) if labels is None else labels, np.inf
        wanted = {name: np.bincount(classes[index], minlength=classes.max() + 1) for name, index in rows.items()}
        for draw in range(DRAWS if together else 0):
            try:
                drawn = replace(self, split_seed=self.split_seed + (draw << 64))._cut(count, held_out, labels, small)
            except Mistake:
                notes = ["too few rows differ, so repeats count as separate observations"]
                return self._folded(rows, held_out, labels, None), notes
            error = max(
                np.abs(np.bincount(classes[drawn[name]], minlength=len(counts)) - counts).sum() / counts.sum()
                for name, counts in wanted.items()
            )
            rows, best = (drawn, error) if error < best else (rows, best)
            if best <= CLOSE_ENOUGH:
                break
        return self._folded(rows, held_out, labels, small), notes

    def small_groups(self, copies: np.ndarray | None, held_out: tuple[str, ...]) -> np.ndarray | None:
        """Without the groups above a tenth of a held-out split, any one of which would skew it."""
        if copies is None:
            return None
        share = min(filter(None, self.shares(len(copies), held_out).values()), default=0)
        too_large = np.bincount(copies)[copies] > max(share * len(copies) / 10, ALWAYS_TOGETHER)
        return np.where(too_large, np.arange(len(copies)), copies)


def _is_cut(name: str) -> bool:
    return name == "train" or name.startswith(folds.FOLD)


def _interleave(order: np.ndarray, strata: np.ndarray, sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Reorders groups so that any stretch has each stratum in proportion, and leaves out the last of each stratum."""
    order = order[np.argsort(strata[order], kind="stable")]
    kept, places = [], []
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        ends = np.cumsum(sizes[members])
        kept.append(members[:-1])
        places.append(((ends - sizes[members] * random.uniform(0.25, 0.75)) / ends[-1])[:-1])
    return np.concatenate(kept)[np.argsort(np.concatenate(places), kind="stable")]
