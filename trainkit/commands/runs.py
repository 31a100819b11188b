import json
from pathlib import Path
from typing import Any

from trainkit import console
from trainkit.commands import Parser
from trainkit.config.tree import COMPONENTS, flatten
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.runs import migration
from trainkit.runs.folder import OUTPUTS, RunFolder, find_runs

MOST_SETTINGS = 8
# These give way to other settings that differ.
FOLLOW_FROM_THE_DATA = ("ema", "monitor", "batch_size", "epochs", "model.dropout", "model.hidden")
SCORES = ("accuracy", "f1", "auroc", "iou", "r2", "loss")


def main(arguments: list[str]) -> None:
    parser = Parser("runs")
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR", help="searched for runs; default: outputs")
    given = parser.parse_args(arguments)
    if absent := [folder for folder in given.folders if not folder.is_dir()]:
        raise Mistake(*(f"{folder} is not a folder." for folder in absent))
    runs = []
    for found in dict.fromkeys(run for folder in given.folders or [OUTPUTS] for run in find_runs(folder)):
        try:
            run = RunFolder.open(found.path)
            runs.append((run, settings(run), run.metrics))
        except Mistake as mistake:
            console.say(f"skipped: {mistake}")
    if not runs:
        console.say(f"no runs in {', '.join(map(str, given.folders or [OUTPUTS]))}")
        return
    keys = differing([values for _, values, _ in runs])
    wanted = {name for run, _, metrics in runs for name in [*worth_showing(metrics), run.record.get("monitor")] if name}
    usual = [f"{split}/{name}" for split in ("train", "val", "test") for name in SCORES]
    scores = [*(name for name in usual if name in wanted), *sorted(wanted - set(usual))]
    keys.sort(key=lambda key: key in FOLLOW_FROM_THE_DATA and len(keys) > MOST_SETTINGS)
    keys.sort(key=lambda key: key not in (*COMPONENTS, "data.path", "data.target"))
    shown_keys = keys[:MOST_SETTINGS]
    rows = [
        [
            shown(run.path),
            metrics.get("status"),
            metrics.get("epoch"),
            *map(values.get, shown_keys),
            *map(metrics.get, scores),
        ]
        for run, values, metrics in runs
    ]
    print(console.table(["run", "status", "epoch", *shown_keys, *scores], rows))
    if keys[MOST_SETTINGS:]:
        console.say(f"they also differ in {', '.join(keys[MOST_SETTINGS:])}")


def worth_showing(metrics: dict[str, Any]) -> list[str]:
    """The test loss is shown only where there is nothing else."""
    names = [name for name in SCORES if f"val/{name}" in metrics or f"test/{name}" in metrics]
    held_out = [f"{split}/{name}" for split in ("val", "test") for name in names[:-1] or names]
    return [name for name in ("train/loss", "val/loss", *held_out) if name in metrics]


def settings(run: RunFolder) -> dict[str, Any]:
    choices = run.record.get("choices", {})
    values = {group: choices.get(group) for group in COMPONENTS}
    for key, value in flatten(migration.config(run.config, run)).items():
        if key.endswith("path") and isinstance(value, str):
            value = shown(value)
        if not key.endswith("._target_"):
            values[key] = value if isinstance(value, int | float | str) else json.dumps(value, default=str)
    return values | {"monitor": run.record.get("monitor") or None}


def differing(runs: list[dict[str, Any]]) -> list[str]:
    """Keys with more than one value. That two different models have different arguments is not worth a column."""
    keys = []
    for key in dict.fromkeys(key for values in runs for key in values):
        group = key.partition(".")[0] if key.startswith(tuple(f"{name}." for name in COMPONENTS)) else ""
        seen: dict[Any, set[Any]] = {}
        for values in runs:
            seen.setdefault(values.get(group), set()).add(values.get(key))
        if any(len(found) > 1 for found in seen.values()):
            keys.append(key)
    return keys
