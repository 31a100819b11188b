"""What the user reads: results on standard output, everything else on standard error."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkit.files import shown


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


def metrics_table(metrics: dict[str, Any]) -> str:
    """A row for each split, and a column for each metric."""
    scores = [key.split("/") for key in metrics if "/" in key and not key.endswith("per_second")]
    splits = [split for split in ("train", "val", "test") if any(owner == split for owner, _ in scores)]
    names = list(dict.fromkeys(name for _, name in scores))
    return table(["", *names], [[split, *(metrics.get(f"{split}/{name}") for name in names)] for split in splits])
