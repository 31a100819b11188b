"""Splits that do not mislead: copies, repeats that are no copies, and series."""

import numpy as np
import pandas as pd
import pytest
from helpers import load_table
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data import arrays, copies
from trainkit.data.splits import Splitter
from trainkit.data.tables import table


def split(frame, seed=0, **options):
    """The frame's rows in each split, and the report."""
    frame.to_csv("t.csv", index=False)
    data = table(Splitter(split_seed=seed), "t.csv", "y", **options)
    return [frame.iloc[each.rows.numpy()] for each in data.splits.values()], "\n".join(data.report)


def coarse(count=900):
    """Few columns with few values, so that different people often have the same row."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(count), "deck": random.choice([1, 2, 3], count, p=[0.2, 0.2, 0.6])})
    frame = frame.assign(
        kind=random.choice(["a", "b"], count), kin=random.poisson(0.5, count), port=random.choice([*"SSCQ"], count)
    )
    return frame.assign(y=np.where(random.random(count) < 0.2 + 0.5 * (frame.kind == "a"), "yes", "no"))


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_match_by_chance_are_separate_observations(seed):
    frame = coarse()
    for part, size in zip(split(frame, seed)[0], (630, 135, 135)):
        assert len(part) == pytest.approx(size, abs=3)
        assert (part.y == "yes").mean() == pytest.approx((frame.y == "yes").mean(), abs=0.02)
        assert ((part.y == "yes") == (part.kind == "a")).mean() == pytest.approx(0.75, abs=0.1)
    np.savez("a.npz", x=frame[["deck", "kin"]].to_numpy(), y=frame.y == "yes")
    assert [len(each) for each in arrays.arrays(Splitter(), "a.npz").splits.values()] == [630, 135, 135]


def straddling(parts, column):
    return sum(len(set(part[column])) for part in parts) - len(set(pd.concat(parts)[column]))


def test_copies_stay_together_under_new_ids_and_a_huge_group_does_not():
    random = np.random.default_rng(0)
    people = coarse(300).assign(fare=random.gamma(2, 20, 300).round(2), age=random.uniform(1, 80, 300).round(1))
    frame = pd.concat([people, people[:100], people[:50]]).assign(id=range(450))
    parts, report = split(frame)
    assert "150 duplicate rows" in report
    assert straddling([part.assign(key=list(zip(part.fare, part.age))) for part in parts], "key") == 0
    parts, report = split(pd.concat([people, *[people[:1]] * 100]).assign(id=range(400)))
    assert [len(part) for part in parts] == [280, 60, 60] and "separate observations" in report


def test_equal_long_texts_are_copies_and_different_ones_tell_rows_apart():
    frame = coarse(400).assign(review=[f"The {n % 200}th thing that we bought here broke" for n in range(400)])
    assert straddling(split(frame)[0], "review") == 0
    twins = pd.concat([coarse(200).assign(fare=np.arange(200) * 1.37, age=np.arange(200) ** 0.5)] * 2)
    assert "duplicate" not in split(twins.assign(review=[f"number {n} said so to us" for n in range(400)]))[1]


@given(st.integers(0, 10**6), st.integers(2, 5), st.sampled_from([2, 6, 12, 200]))
def test_whatever_repeats_a_split_keeps_its_size_and_its_class_shares(seed, classes, largest):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, largest + 1, 2000 // largest)
    groups = np.repeat(np.cumsum(sizes) - sizes, sizes)
    labels = np.repeat(random.choice(classes, len(sizes), p=random.dirichlet([3] * classes)), sizes)
    rows = Splitter(0.15, 0.15, seed).at_random(len(labels), ("val", "test"), labels, groups)[0]
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(labels)))
    for name in ("val", "test"):
        assert len(rows[name]) / len(labels) == pytest.approx(0.15, abs=0.01)
        shares = [np.bincount(each, minlength=classes) / len(each) for each in (labels[rows[name]], labels)]
        assert np.abs(np.subtract(*shares)).max() < 0.04
        small = set(groups[np.repeat(sizes, sizes) <= 0.015 * len(labels)])
        assert not small & set(groups[rows[name]]) & set(groups[rows["train"]])


def test_groupings_join_at_any_remove():
    joined = copies.joined(np.array([0, 0, 2, 2, 4, 5]), None, np.array([0, 1, 1, 3, 3, 5]))
    assert joined.tolist() == [0, 0, 0, 0, 0, 5]


def walk(count=400, seed=0):
    random = np.random.default_rng(seed)
    days = pd.date_range("2020-01-01", periods=count)
    return pd.DataFrame({"day": days, "x": random.normal(size=count), "y": random.normal(size=count).cumsum()})


def panel(stores=8, count=60):
    return pd.concat([walk(count, n).assign(store=f"s{n}", y=lambda f, n=n: f.y + 100 * n) for n in range(stores)])


def noise(frame):
    return np.random.default_rng(9).normal(size=len(frame))


SERIES = {
    "rising": walk,
    "falling": lambda: walk()[::-1],
    "a few rows out of place or undated": lambda: pd.concat([walk()[5:], walk()[:3], walk()[3:5].assign(day=pd.NaT)]),
    "classes": lambda: walk().assign(y=np.where(np.arange(400) // 15 % 2, "wet", "dry")),
    "by store, then by day": panel,
    "short stretches": lambda: panel(60, 10),
    "by day, then by store": lambda: panel().sort_values(["day", "store"]),
    "by day, store and item": lambda: (
        panel(24)
        .assign(
            item=lambda f: f.store.str[1:].astype(int) % 6,
            store=lambda f: f.store.str[1:].astype(int) // 6,
            y=lambda f: f.y + 100 * np.random.default_rng(0).normal(size=24).repeat(60) * 30,
        )
        .sort_values(["day", "store", "item"])
    ),
    "with no column for the store": lambda: panel().drop(columns="store"),
}
OTHERS = {
    "shuffled": lambda: walk().sample(frac=1, random_state=0),
    "unrelated neighbours": lambda: walk().assign(y=noise),
    "levels of stores alone": lambda: panel().assign(y=lambda f: noise(f) + 100 * f.store.str[1].astype(int)),
    "in order of the target within each day": lambda: panel().assign(y=noise).sort_values(["day", "y"]),
    "sorted by birth": lambda: walk().assign(y=np.arange(400.0) / 7).rename(columns={"day": "DateOfBirth"}),
    "a class that comes last": lambda: walk().assign(y=np.repeat(["a", "b", "a", "c"], [150, 100, 120, 30])),
}


@pytest.mark.parametrize("kind", SERIES)
def test_a_series_holds_out_its_latest_rows(kind):
    (train, val, test), report = split(SERIES[kind]())
    assert "split by time, on day: the rows follow it" in report
    assert train.day.max() < val.day.min() and val.day.max() < test.day.min()


@pytest.mark.parametrize("kind", OTHERS)
def test_other_dated_tables_are_split_at_random_and_say_why(kind):
    frame = OTHERS[kind]()
    parts, report = split(frame)
    assert "split at random: " in report
    assert all(one.equals(other) for one, other in zip(parts, split(frame, split="random")[0]))


def test_a_series_is_one_even_if_its_date_is_ignored_and_row_numbers_are_the_files():
    frame = walk().assign(y=lambda f: f.y.mask(f.index % 7 == 0))
    frame.to_csv("t.csv", index=False)
    rows = load_table("t.csv", "y", ignore="day").splits["test"].rows.tolist()
    assert rows == frame.dropna().index[-len(rows) :].tolist()
