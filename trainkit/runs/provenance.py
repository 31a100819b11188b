"""Where a run came from."""

import functools
import platform
import subprocess
import sys
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import trainkit


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@functools.cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pytorch-lightning", "hydra-core", "numpy")}
    return {"trainkit": trainkit.__version__, "python": platform.python_version(), **libraries}


def git_commit() -> str | None:
    try:
        found = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
            capture_output=True,
            text=True,
            timeout=5,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() or None


def provenance(arguments: list[str]) -> dict[str, Any]:
    return {
        "started": now(),
        "command": ["trainkit", *arguments],
        "cwd": str(Path.cwd()),
        "versions": versions(),
        "platform": sys.platform,
        "git_commit": git_commit(),
    }
