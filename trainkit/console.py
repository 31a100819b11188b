"""What the user reads: results on standard output, everything else on standard error."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkit.files import shown

SPEED = "train/samples_per_second"
SPREAD = "val_std"  # the standard deviation of val/… over an ensemble's members
OF_A_SPLIT = rf"(train|{SPREAD}(?=/)|val|test)[/_](.+)"


def say(message: str = "") -> None:
    print(message, file=sys.stderr, flush=True)


def command(*words: str | Path) -> str:
    """A trainkit command that works when pasted back, also where the environment is not activated."""
    script = shutil.which("trainkit")
    ours = script is not None and Path(script).parent == Path(sys.executable).parent
    program = ["trainkit"] if ours else [shown(sys.executable), "-m", "trainkit"]
    return shlex.join([*program, *(shown(word) if isinstance(word, Path) else word for word in words)])


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return str(value)


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns that are never cut or wrapped, so that a path in them can be pasted."""
    lines = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(text.ljust(width) for text, width in zip(line, widths)).rstrip() for line in lines)


def metrics_table(metrics: dict[str, Any], labels: Mapping[str, str] = {}) -> str:
    """A row for each split, and a column for each metric. A user's module may log val_loss, or just loss."""
    rows: dict[str, dict[str, float]] = {"train": {}, "val": {}, SPREAD: {}, "test": {}, "": {}}
    for key, value in metrics.items():
        if isinstance(value, float) and key != SPEED:
            split, name = match.groups() if (match := re.fullmatch(OF_A_SPLIT, key)) else ("", key)
            rows[split][name] = value
    shown_first = [*rows["val"], *rows["test"]]
    names = list(
        dict.fromkeys([*(name for name in rows["train"] if name == "loss"), *shown_first, *rows["train"], *rows[""]])
    )
    labels = {SPREAD: "± folds", **labels}
    lines = [[labels.get(split, split), *map(row.get, names)] for split, row in rows.items() if row]
    return table(["", *names], lines)
