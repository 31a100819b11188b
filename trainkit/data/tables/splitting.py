"""How a table's rows are split: at random, by time or by group."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, islice

import numpy as np
import pyarrow.compute as pc

from trainkit.data import copies
from trainkit.data.media.items import Items
from trainkit.data.splits import Rows, Splitter
from trainkit.data.tables import series
from trainkit.data.tables.cells import is_whole, to_numpy
from trainkit.data.tables.columns import LABELS, Column, Reader
from trainkit.data.tables.ids import FREE_TEXT, ID
from trainkit.errors import Mistake

LONG_TEXT = 25  # characters. Two rows with the same free text of this length are of one thing.
MOST_GROUPINGS = 12  # columns tried as the groups of a series


def groups_by(reader: Reader, split: str, by: str, kept: np.ndarray, column: Column | None = None) -> np.ndarray:
    """Each kept row's group or moment. `column` says how to read dates, where that is already known."""
    if split == "group":
        groups = reader.label_column(by, limit=len(reader.sheet.lines))[1].astype(float)
        groups[groups == 0] = np.nan
    elif reader.infer(by) == "number":
        groups = reader.numbers(by)
    else:
        groups = reader.seconds(column or Column(by, "date"), by, learn=column is None)
    if len(gaps := kept[np.isnan(groups[kept])]):
        raise Mistake(f"{reader.sheet.where(gaps[0])}: column '{by}' is empty, so the row cannot be split by {split}.")
    return groups[kept]


@dataclass
class Splitting:
    """Everything here is of the `kept` rows, those with a target."""

    reader: Reader
    splitter: Splitter
    held_out: tuple[str, ...]
    kept: np.ndarray
    y: np.ndarray
    columns: list[Column]
    values: dict[str, np.ndarray]
    left_out: dict[str, str]
    images: list[Items] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.labels = self.y if self.y.ndim == 1 else None
        self.observations = len(self.y)  # the rows, with copies counted once
        self.is_random = False

    def split(self, how: str, by: str | None) -> tuple[Rows, list[str]]:
        """The rows of each split, and what to tell the user."""
        dated = [column.name for column in self.columns if column.type == "date"]
        by = dated[0] if how == "time" and not by and len(dated) == 1 else by
        if (how in ("auto", "random")) != (by is None):
            advice = "Set data.split=time or data.split=group." if by else "Name it with data.split_by=COLUMN."
            raise Mistake(f"data.split={how} {'takes no' if by else 'needs a'} column to split by. {advice}")
        if by:
            return self._by(groups_by(self.reader, how, by, self.kept), how == "time"), [f"split by {how}, on {by}"]
        rows, reason = self._as_series() if how == "auto" else (None, "")
        if rows:
            return rows, [f"split by time, on {reason} (data.split=random changes that)"]
        found, self.is_random = self._copies(), True
        self.observations = len(self.y) if found is None else int(np.sum(found == np.arange(len(found))))
        rows, notes = self.splitter.at_random(len(self.y), self.held_out, self.labels, found)
        return rows, [f"split at random{reason and ': '}{reason}", *notes]

    def _by(self, groups: np.ndarray, in_order: bool) -> Rows:
        return self.splitter.split(len(self.y), self.held_out, self.labels, groups, in_order)

    def _as_series(self) -> tuple[Rows | None, str]:
        reason = "there is no date to follow"
        for name, times in self._dates():
            related = 0 if series.ATTRIBUTE.search(name) else series.relation(times, self.y, self._groupings())
            if not related:
                reason = f"the rows are not a series in {name}"
                continue
            rows = self._by(np.nan_to_num(times, nan=-np.inf), in_order=True)  # a row with no date is trained on
            if 2 * len(rows["train"]) < len(self.y) * (
                1 - sum(self.splitter.shares(len(self.y), self.held_out).values())
            ):
                reason = f"too many rows share the last values of {name}"
            elif self.labels is not None and not np.isin(self.labels, self.labels[rows["train"]]).all():
                reason = f"holding out the latest of {name} would take a whole class from training"
            else:
                return rows, f"{name}: the rows follow it, and neighbours' targets correlate at {related:.2f}"
        return None, reason

    def _dates(self) -> Iterator[tuple[str, np.ndarray]]:
        for column in (column for column in self.columns if column.type == "date"):
            yield column.name, self.values[f"{column.name}.days"] * 24 + self.values[f"{column.name}.hour"]
        # The other columns still tell a row's neighbours when the date is kept from the model.
        for name in (name for name, reason in self.left_out.items() if reason == "ignored"):
            with suppress(Mistake):
                if self.reader.infer(name) == "date":
                    yield name, self.reader.seconds(Column(name, "date"), name, learn=True)[self.kept]

    def _groupings(self) -> Iterator[np.ndarray]:
        def each() -> Iterator[np.ndarray]:
            named = (name for name, reason in self.left_out.items() if reason in (ID, "ignored"))
            yield from (self.reader.cells[name].distinct()[0][self.kept] for name in named)
            yield from (self.values[column.name] for column in self.columns if column.type in LABELS)
            numbers = (self.values[column.name] for column in self.columns if column.type == "number")
            yield from (np.nan_to_num(values) for values in numbers if is_whole(values))

        def repeats(groups: np.ndarray) -> bool:
            return 3 * len(np.unique(groups)) <= len(groups)

        keys = []
        for groups in islice(filter(repeats, each()), MOST_GROUPINGS):
            keys.append(groups)
            yield groups
        together = (copies.equal_rows(some) for count in (2, 3) for some in combinations(keys[:4], count))
        yield from (groups for groups in together if groups is not None and repeats(groups))  # a store and an item

    def _copies(self) -> np.ndarray | None:
        follow_from_days = {
            f"{c.name}.{part}" for c in self.columns for part in c.parts if part not in ("days", "hour")
        }
        compared = [values for name, values in self.values.items() if name not in follow_from_days]
        compared += list(self.y.reshape(len(self.y), -1).T)
        by_text = []
        for name in (name for name, reason in self.left_out.items() if reason == FREE_TEXT):
            codes, texts = self.reader.cells[name].distinct()
            compared.append(codes := codes[self.kept])
            long = np.append(to_numpy(pc.utf8_length(texts)) >= LONG_TEXT, False)[codes]
            found = copies.firsts(np.where(long, codes, -1 - np.arange(len(codes))))
            by_text.append(self.splitter.small_groups(found, self.held_out))  # a stock phrase joins nothing
        for items in self.images:
            codes = np.unique(np.array(items.keys), return_inverse=True)[1][self.kept]
            present = np.array([value is not None for value in items.take(self.kept)])
            compared.append(codes)
            found = copies.firsts(np.where(present, codes, -1 - np.arange(len(codes))))
            by_text.append(self.splitter.small_groups(found, self.held_out))
        return copies.joined(copies.improbable(copies.equal_rows(compared), compared), *by_text)
