"""Writes that survive a kill or a full disk, and the per-user folders."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from trainkit.errors import Mistake, RunFailed


def cache_folder() -> Path:
    return Path(os.environ.get("TRAINKIT_CACHE") or platformdirs.user_cache_path("trainkit"))


def state_folder() -> Path:
    return Path(os.environ.get("TRAINKIT_STATE") or platformdirs.user_state_path("trainkit"))


@contextmanager
def naming(path: Path, failure: type[Exception] = RunFailed) -> Iterator[None]:
    """Turns a failed write into a message with the path in it."""
    try:
        yield
    except OSError as error:
        raise failure(f"cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path, failure: type[Exception] = RunFailed) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole and on disk."""
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which a rename would destroy
        with naming(path, failure), path.open("wb") as stream:
            yield stream
        return
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with naming(path, failure):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, content: bytes | memoryview | str, failure: type[Exception] = RunFailed) -> None:
    with replacing(path, failure) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def append(path: Path, text: str) -> None:
    # Never through a link: in a run from someone else, it could point at any of the user's files.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
    with naming(path), open(os.open(path, flags, 0o666), "w", encoding="utf-8", errors="replace") as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise Mistake(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise Mistake(f"{path} is damaged: {error}.") from None
    if not isinstance(value, dict):
        raise Mistake(f"{path} is damaged: it holds no JSON object.")
    return value


def shown(path: Path | str) -> str:
    """The path as short as it can be while it still works from here."""
    path = Path(path).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a CSV cell as a formula. Numbers stay as they are."""
    if not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return "'" + cell
    return cell
