"""What a run uses, and where it fails."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from trainkit import console
from trainkit.config.overrides import Override
from trainkit.data.dataset import Split
from trainkit.data.nested import leaves, mapped
from trainkit.engines import speed
from trainkit.errors import Mistake, counted
from trainkit.files import as_text, shown, write
from trainkit.jobs.trained import Trained
from trainkit.tasks import Task
from trainkit.tasks.findings import MOST_LISTED, Findings
from trainkit.tasks.outputs import Forward
from trainkit.tasks.pictures import png
from trainkit.training.isolation import isolated

PICTURE, IMPORTANCE, MISTAKES = "explain.png", "importance.csv", "mistakes.csv"
# For each column, so many rows are shuffled in all: a sample of many, or few several times. Wide data gets fewer.
SHUFFLED, FEWEST_SHUFFLED, MOST_SHUFFLES, USUAL_COLUMNS = 10_000, 200, 10, 50


@dataclass
class Explanation:
    text: str
    importance: dict[str, float]  # by column, largest first. Empty for inputs with no columns, such as images.
    mistakes: Path
    picture: Path

    def __str__(self) -> str:
        return self.text


def explain(trained: Trained, source: Any, overrides: Sequence[Override]) -> Explanation:
    task, folder = trained.with_threshold(overrides), trained.folder.path
    task.refuse_answers("explain it")
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().resolve() == (folder / MISTAKES).resolve():
        raise Mistake(f"{shown(folder / MISTAKES)} is the input too, and would be lost. Explain a copy of it.")
    with isolated(), trained.code.importable():
        data = trained.labelled(source, overrides)
        name, split = list(data.splits.items())[-1]
        held_out = [each for key, each in data.splits.items() if key != "train"] or [split]
        groups = {} if task.description.as_read().inputs.IS_IMAGE else task.description.inputs.groups()
        forward = speed.for_predicting(task, len(split) + len(groups) * SHUFFLED, trained.config["fast"])
        findings = task.findings(split, forward)
        importance = _importance(task, held_out, groups, forward) if groups else {}
        origin = data.origin(name, split.rows.numpy()[findings.mistakes])
    write(folder / MISTAKES, _csv(_side_by_side(origin, findings.columns)), Mistake)
    write(folder / PICTURE, _drawn(findings, importance, task.ERROR), Mistake)
    rows = counted(len(split), "row" if source is not None else f"{'out-of-fold' if split.edges else name} row")
    parts = [f"on {rows}" + ", which it was trained on" * (name == "train"), findings.text]
    if importance:
        write(folder / IMPORTANCE, _csv([("column", importance), ("importance", importance.values())]), Mistake)
        heading = ["column", f"importance: the rise in {task.ERROR} when it is shuffled"]
        parts.append(console.table(heading, list(importance.items())[:MOST_LISTED]))
    files = (shown(folder / file) for file in (PICTURE, *[IMPORTANCE] * bool(importance), MISTAKES))
    parts.append("\n".join(f"wrote {file}" for file in files) + f", with {counted(len(findings.mistakes), 'row')}")
    return Explanation("\n\n".join(parts), importance, folder / MISTAKES, folder / PICTURE)


def _importance(task: Task, splits: list[Split], groups: dict[str, Any], forward: Forward) -> dict[str, float]:
    """Breiman's permutation importance. All the inputs that come from one column move together."""
    random, rows = np.random.default_rng(0), sum(map(len, splits))
    budget = max(SHUFFLED * USUAL_COLUMNS // max(len(groups), USUAL_COLUMNS), FEWEST_SHUFFLED)
    budget = budget if task.description.inputs.IS_TENSOR else FEWEST_SHUFFLED  # a tower runs for every column
    samples = [_sample(split, min(budget / rows, 1), min(max(budget // rows, 1), MOST_SHUFFLES)) for split in splits]
    orders = [torch.from_numpy(random.permutation(len(sample))) for sample in samples]

    def error(tensor: int, places: Any) -> float:
        found = []
        for sample, order in zip(samples, orders):
            x = mapped(sample.x, Tensor.clone)
            leaves(x)[tensor][:, places] = leaves(x)[tensor][:, places][order]
            found += [task.errors(*pair) for pair in task.answers(replace(sample, x=x), forward)]
        return task.overall(torch.cat(found))

    before = error(0, [])
    return dict(sorted(((name, error(*where) - before) for name, where in groups.items()), key=lambda pair: -pair[1]))


def _sample(split: Split, share: float, times: int) -> Split:
    """In memory: a `share` of each fold's rows, each so many `times`."""
    random, edges = np.random.default_rng(0), split.edges or (0, len(split))
    folds = [start + random.permutation(stop - start) for start, stop in itertools.pairwise(edges)]
    folds = [np.tile(fold[: max(round(share * len(fold)), 1)], times) for fold in folds]
    x, y = next(split.read([torch.from_numpy(np.concatenate(folds))]))
    ends = tuple(np.cumsum([0, *map(len, folds)]).tolist())
    return Split(x, y, torch.arange(len(y)), edges=ends if split.edges else ())


def _side_by_side(origin: list[tuple[str, Any]], verdicts: dict[str, Any]) -> list[tuple[str, Any]]:
    """A column of the user's own gives way if it has the name of one of trainkit's."""
    first, *own = origin
    taken = {first[0], *verdicts}
    return [first, *((f"{name} (own)" if name in taken else name, cells) for name, cells in own), *verdicts.items()]


def _csv(columns: Sequence[tuple[str, Iterable[Any]]]) -> str:
    text = io.StringIO()
    lines = zip(*([name, *cells] for name, cells in columns))
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    return text.getvalue()


@matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False})
def _drawn(findings: Findings, importance: dict[str, float], error: str) -> bytes:
    def bars(axes: Any) -> None:
        largest = list(importance.items())[:MOST_LISTED][::-1]
        axes.barh(range(len(largest)), [value for _, value in largest], tick_label=[name[:28] for name, _ in largest])
        axes.set(xlabel=f"rise in {error} when shuffled", title="importance")

    panels = [*[bars] * (len(importance) > 1), *findings.panels]
    figure = Figure((5.5 * len(panels), 5), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0]):
        panel(axes)
    return png(figure)
