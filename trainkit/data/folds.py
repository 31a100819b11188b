"""The folds of an ensemble: each member is validated on one, and trains on the others."""

import numpy as np

from trainkit.errors import Mistake

FOLD = "fold_"  # and its number, among the names of the splits
# Rows outside the test split, and the members that fewer than so many can afford. Even numbers share out over cores.
AFFORDED = {40: 1, 5_000: 8, 20_000: 6, 2_000_000: 4}


def afforded(rows: int) -> int:
    return next((members for limit, members in AFFORDED.items() if rows < limit), 1)


def deal(
    rows: np.ndarray, count: int, labels: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> dict[str, np.ndarray]:
    """`rows` in folds of about one size and one mix of `labels`, with each group whole. The smallest comes first."""
    _, first, group_of, sizes = np.unique(
        rows if groups is None else groups[rows], return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < count:
        things = "rows" if len(sizes) == len(rows) else "groups of rows"
        raise Mistake(f"folds={count} needs as many {things} outside the test split, and there are {len(sizes)}.")
    strata = np.zeros(len(sizes), int) if labels is None else labels[rows][first]
    order = np.random.default_rng([seed, count]).permutation(len(sizes))
    order = order[np.lexsort((strata[order], -sizes[order]))]
    owner, held = np.empty(len(sizes), int), np.zeros((strata.max() + 1, count), int)  # rows, by stratum and fold
    total, several = np.zeros(count, int), int(np.sum(sizes > 1))
    for group in order[:several]:  # the largest first, each to where its class is scarcest
        owner[group] = fold = np.lexsort((total, held[strata[group]], total > 0))[0]
        held[strata[group], fold] += sizes[group]
        total[fold] += sizes[group]
    alone = order[several:]
    for members in np.split(alone, np.flatnonzero(np.diff(strata[alone])) + 1) if len(alone) else ():
        taken = _levelled(held[strata[members[0]]], total, len(members))
        owner[members], total = np.repeat(np.arange(count), taken), total + taken
    folds = sorted((rows[owner[group_of] == fold] for fold in range(count)), key=len)
    return {f"{FOLD}{number}": fold for number, fold in enumerate(folds)}


def _levelled(held: np.ndarray, total: np.ndarray, more: int) -> np.ndarray:
    """How many of `more` rows each fold gets, if each goes to the one that holds fewest. Ties go to a small `total`."""
    ordered = np.sort(held)
    level = ((np.cumsum(ordered) + more) // np.arange(1, len(held) + 1)).min()
    taken = np.maximum(level - held, 0)
    taken[np.lexsort((total + taken, held + taken, total + taken > 0))[: more - taken.sum()]] += 1
    return taken
