"""Trials in order, best first, and the files that say so."""

import csv
import io
import json
import statistics
from typing import Any

from trainkit.config.interpolation import escaped
from trainkit.config.sources import option_of
from trainkit.config.space import Plan
from trainkit.config.tree import COMPONENTS
from trainkit.files import as_text, write
from trainkit.runs.folder import RunFolder, SweepFolder, to_yaml
from trainkit.sweeps.journal import Trial
from trainkit.training.monitor import Monitor

STATUSES = ("finished", "pruned", "running", "failed")
Row = dict[str, Any]


def leaderboard(plan: Plan, trials: list[Trial]) -> list[Row]:
    """A row for each trial. With several seeds, settings are ranked by their mean, and seeds within a setting."""
    monitor, repeats = plan.monitor or "", len(plan.seeds) or 1
    settings: dict[int, list[Trial]] = {}
    for trial in trials:
        settings.setdefault(trial.number // repeats, []).append(trial)

    def place(group: list[Trial]) -> tuple[Any, ...]:
        """A setting that one seed broke comes after all that none did, and so does one that was stopped sooner."""
        ranks = [Monitor(monitor, plan.mode or "min").key(trial.metrics) for trial in group if monitor in trial.metrics]
        statuses = [STATUSES.index(trial.status) for trial in group]
        return min(statuses), max(statuses), *(statistics.fmean(column) for column in zip(*ranks))

    rows = []
    for group in sorted(settings.values(), key=place):
        scores = [trial.metrics[monitor] for trial in group if trial.status == "finished"]
        spread = {
            "mean": statistics.fmean(scores) if scores else None,
            "std": statistics.stdev(scores) if scores[1:] else None,
        }
        for trial in sorted(group, key=lambda trial: place([trial])):
            row = {"trial": trial.number, "status": trial.status, **trial.settings, monitor: trial.metrics.get(monitor)}
            rows.append(
                row | (spread if plan.seeds else {}) | {"epochs_run": trial.metrics.get("epoch"), "error": trial.error}
            )
    return rows


def write_leaderboard(folder: SweepFolder, rows: list[Row]) -> None:
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    for line in lines:
        cells = ("" if cell is None else cell if isinstance(cell, str) else json.dumps(cell) for cell in line)
        csv.writer(text, lineterminator="\n").writerow(map(as_text, cells))
    write(folder.path / "leaderboard.csv", text.getvalue())


def write_best(folder: SweepFolder, winner: RunFolder) -> None:
    """The winner's config as an experiment file."""
    values = {key: value for key, value in winner.config.items() if key not in ("out", "device")}
    choices = {
        group: option_of(group, values[group]["_target_"]) or "custom" for group in COMPONENTS if group in values
    }
    defaults = [{f"override /{group}": name} for group, name in choices.items()]
    heading = f"# @package _global_\n# The settings of {winner.path.name}, which won this sweep.\n"
    write(folder.path / "best.yaml", heading + to_yaml({"defaults": defaults} | escaped(values)))
