"""A per-user record of the runs that this user made, kept outside the runs, so that no run can vouch for itself."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit import console
from trainkit.errors import RunFailed
from trainkit.files import spare_folder, state_folder, write
from trainkit.runs.folder import Folder, RunFolder


def _marks(what_runs: dict[str, Any], code: Path, cwd: str | None) -> Iterator[Path]:
    """A file named by the hash of all that decides which code is executed; and its stand-in for an unwritable home."""
    digest = hashlib.sha256(json.dumps([what_runs, cwd], sort_keys=True, default=str).encode())
    for path in sorted(code.rglob("*")):
        content = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else path.is_symlink()
        digest.update(json.dumps([path.relative_to(code).as_posix(), content]).encode())
    yield state_folder() / "trusted" / digest.hexdigest()
    if spare := spare_folder(state_folder()):
        yield spare / digest.hexdigest()


def of_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """The part of a sweep's plan that decides what runs."""
    return {key: plan.get(key) for key in ("space", "bases", "launcher")} | (
        {"env": plan["env"]} if plan.get("env") else {}
    )


def remember(what_runs: dict[str, Any], code: Path, cwd: str | None) -> None:
    for mark in _marks(what_runs, code, cwd):
        with suppress(RunFailed):
            return write(mark, "")
    console.say(f"cannot write to {state_folder()}, so this run will need --trust. TRAINKIT_STATE names another place.")


def what_runs(folder: Folder) -> dict[str, Any]:
    """Exactly as it is stored."""
    return folder.config if isinstance(folder, RunFolder) else of_plan(folder.record.get("plan", {}))


def is_own(folder: Folder) -> bool:
    return any(map(os.path.exists, _marks(what_runs(folder), folder.code, folder.record.get("cwd"))))
