"""Writes that survive a kill or a full disk, and the per-user folders."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from trainkit.errors import Mistake, RunFailed, listing


def cache_folder() -> Path:
    return Path(os.environ.get("TRAINKIT_CACHE") or platformdirs.user_cache_path("trainkit"))


def state_folder() -> Path:
    return Path(os.environ.get("TRAINKIT_STATE") or platformdirs.user_state_path("trainkit"))


def spare_folder(unwritable: Path) -> Path | None:
    """A stand-in for a per-user folder, in the temporary one. None unless it is this user's alone."""
    with suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"trainkit-{os.getuid()}")
        spare.mkdir(0o700, exist_ok=True)
        found = spare.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return spare / hashlib.sha256(os.fsencode(unwritable)).hexdigest()[:16]
    return None


def house_matplotlib() -> None:
    """With an unwritable home, matplotlib would complain, and list the fonts again, in every process."""
    if sys.platform != "linux" or os.environ.get("MPLCONFIGDIR") or "matplotlib" in sys.modules:
        return
    for folder in (platformdirs.user_config_path("matplotlib"), platformdirs.user_cache_path("matplotlib")):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK) and (spare := spare_folder(folder)):
            os.environ["MPLCONFIGDIR"] = str(spare)


@contextmanager
def naming(path: Path, failure: type[Exception] = RunFailed) -> Iterator[None]:
    """Turns a failed write into a message with the path in it."""
    try:
        yield
    except OSError as error:
        raise failure(f"cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path, failure: type[Exception] = RunFailed) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place, and its mode, only once it is whole and on disk. No link is followed."""
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with naming(path, failure):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                _copy_rights(path, file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _copy_rights(path: Path, descriptor: int) -> None:
    with suppress(OSError):  # there is no such file yet, or the file system has no modes
        old = path.lstat()
        if stat.S_ISREG(old.st_mode):
            os.fchmod(descriptor, old.st_mode & 0o777)
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)


@contextmanager
def delivering(path: Path) -> Iterator[BinaryIO]:
    """A file that the user has named. As with the shell's `>`, links, devices and pipes stay what they are."""
    with naming(path, Mistake):
        real = Path(os.path.realpath(path))
        if real.is_symlink():
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        if path.exists() and (not path.is_file() or _is_descriptor(path)):
            with suppress(BrokenPipeError), path.open("ab") as stream:
                yield stream
        elif real.exists() and not (
            real.stat().st_nlink == 1 and all(os.access(p, os.W_OK) for p in (real, real.parent))
        ):
            # A rename would part it from its other names, or ignore its rights. Until all is ready, it stays as it is.
            with real.open("r+b") as file, tempfile.TemporaryFile() as draft:
                yield draft
                draft.seek(0)
                shutil.copyfileobj(draft, file)
                file.truncate()
        else:
            with replacing(real, Mistake) as whole:
                yield whole


def _is_descriptor(path: Path) -> bool:
    """As /dev/stdout is, even when the shell has pointed it at a plain file."""
    folder = Path(os.path.realpath(path.parent))
    if folder == Path("/dev/fd") or folder.is_relative_to("/proc"):
        return True
    return path.is_symlink() and _is_descriptor(folder / path.readlink())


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


def read_json(path: Path, needed: Mapping[str, type] = {}) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise Mistake(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise Mistake(f"{path} is damaged: {error}.") from None
    if not isinstance(value, dict):
        raise Mistake(f"{path} is damaged: it holds no JSON object.")
    if missing := lacking(value, needed):
        raise Mistake(f"{path} is damaged: it has no {listing(map(repr, missing))}.")
    return value


def lacking(value: Any, needed: Mapping[str, Any]) -> list[str]:
    """The keys that `value` does not have with their types."""
    found = value if isinstance(value, dict) else {}
    return [key for key, kind in needed.items() if key not in found or not isinstance(found[key], kind)]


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
