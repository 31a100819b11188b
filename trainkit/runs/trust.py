"""A per-user record of the runs that this user made, kept outside the runs, so that no run can vouch for itself."""

import hashlib
import json
from pathlib import Path
from typing import Any

from trainkit.files import state_folder, write


def _mark(config: dict[str, Any], code: Path, source: str | None) -> Path:
    """A file named by the hash of all that decides which code a run executes."""
    digest = hashlib.sha256(json.dumps([config, source], sort_keys=True, default=str).encode())
    for path in sorted(code.rglob("*")):
        content = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else path.is_symlink()
        digest.update(json.dumps([path.relative_to(code).as_posix(), content]).encode())
    return state_folder() / "trusted" / digest.hexdigest()


def remember(config: dict[str, Any], code: Path, source: str | None) -> None:
    write(_mark(config, code, source), "")


def is_known(config: dict[str, Any], code: Path, source: str | None) -> bool:
    return _mark(config, code, source).exists()
