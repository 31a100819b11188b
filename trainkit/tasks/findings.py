"""Where a model's answers are right and wrong, in words and as drawings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.console import cell, table

MOST_LISTED, MOST_DRAWN, BINS = 20, 5000, 10
Panel = Callable[[Any], None]  # draws on matplotlib's Axes


@dataclass
class Findings:
    text: str
    panels: list[Panel]
    mistakes: np.ndarray  # the places of the rows that are wrong, worst first
    columns: dict[str, Any]  # what to say of each of those


def worst_first(errors: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    order = np.argsort(-errors, kind="stable")
    return order[wrong[order]]


def by_class(heading: str, names: list[str], hits: np.ndarray, guessed: np.ndarray, true: np.ndarray) -> str:
    """Precision and recall, which are blank where they are of no rows. Of many classes, those with most mistakes."""
    present = np.flatnonzero(guessed + true)
    shown = np.sort(present[np.argsort((2 * hits - guessed - true)[present], kind="stable")[:MOST_LISTED]])
    rows = [
        [names[n], f"{true[n]:,}", *(float(hits[n] / of[n]) if of[n] else None for of in (guessed, true))]
        for n in shown
    ]
    more = f"\nand {len(present) - len(shown):,} more, with fewer mistakes" * (len(present) > len(shown))
    return table([heading, "rows", "precision", "recall"], rows) + more


def confusions(names: list[str], guess: np.ndarray, y: np.ndarray) -> str:
    """The whole matrix if it is small, else its largest entries off the diagonal."""
    if len(names) <= MOST_LISTED // 2:
        counts = np.bincount(y * len(names) + guess, minlength=len(names) ** 2).reshape(len(names), -1)
        return table(["true \\ predicted", *names], [[name, *row] for name, row in zip(names, counts.tolist())])
    pairs, counts = np.unique(np.stack([y, guess], 1)[y != guess], axis=0, return_counts=True)
    largest = np.argsort(-counts, kind="stable")[: MOST_LISTED // 2]
    return table(["true", "taken for", "rows"], [[*(names[n] for n in pairs[i]), int(counts[i])] for i in largest])


def calibration(said: np.ndarray, happened: np.ndarray, of_what: str) -> tuple[str, Panel]:
    """Probabilities against how often they come true, in bins of equal width."""
    bins = np.minimum((said * BINS).astype(int), BINS - 1)
    rows, promised, kept = (np.bincount(bins, weights, BINS) for weights in (None, said, happened))
    gap, filled = np.abs(promised - kept).sum() / len(said), rows > 0

    def draw(axes: Any) -> None:
        from scipy.stats import binom

        x, y = promised[filled] / rows[filled], kept[filled] / rows[filled]
        axes.axline((0, 0), slope=1, color="grey")
        low, high = np.divide(binom.interval(0.95, rows[filled], x.clip(0, 1)), rows[filled])
        axes.vlines(x, low, high, "lightgrey", linewidth=6)
        axes.plot(x, y, "o")
        for place in zip(rows[filled], x, y):
            axes.annotate(f"{place[0]:,}", place[1:], (5, -9), textcoords="offset points", fontsize="x-small")
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel=f"probability of {of_what}"[:50])
        axes.set(ylabel="how often it is true", title="calibration; grey is what chance allows")

    text = f"calibration: the probability of {of_what} averages {said.mean():.3f}, and it is true for "
    return f"{text}{happened.mean():.3f}; bin by bin, they are {gap:.3f} apart", draw


def residuals(names: list[str], predicted: np.ndarray, y: np.ndarray) -> tuple[str, list[Panel]]:
    """Of (rows, values). The first value is drawn."""
    errors = predicted - y
    rows = [
        [name, *map(cell, map(float, [own.mean(), own.std(), *np.quantile(own, [0.05, 0.5, 0.95]), abs(own).max()]))]
        for name, own in zip(names[:MOST_LISTED], errors.T)
    ]
    some = slice(None, None, len(y) // MOST_DRAWN + 1)

    def against_true(axes: Any) -> None:
        axes.plot(y[some, 0], predicted[some, 0], ".", alpha=0.5)
        axes.axline((y[0, 0], y[0, 0]), slope=1, color="grey")
        axes.set(xlabel="true", ylabel="predicted", title=names[0][:45])

    def against_predicted(axes: Any) -> None:
        axes.plot(predicted[some, 0], errors[some, 0], ".", alpha=0.5)
        axes.axhline(0, color="grey")
        axes.set(xlabel="predicted", ylabel="predicted − true", title="residuals")

    heading = ["residuals: predicted - true", "mean", "spread", "5%", "median", "95%", "largest"]
    return table(heading, rows), [against_true, against_predicted]
