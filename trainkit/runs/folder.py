"""A run or sweep folder on disk. Nothing here imports torch."""

import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml

from trainkit.errors import Mistake, RunFailed
from trainkit.files import append, naming, read_json, shown, write, write_json

FORMAT = 2
OUTPUTS = Path("outputs")
MENDED = "`trainkit resume` on the run writes it again."
RECORDED = {
    "format": int,
    "cwd": str,
    "choices": dict,
    "resumes": list,
    "batch_size": int,
    "data_fingerprint": str,
    "monitor": str,
    "monitor_mode": str,
    "plan": dict,
}


@dataclass(frozen=True)
class Folder:
    """What runs and sweeps share: a record that marks the folder, a lock, and being born whole."""

    path: Path
    RECORD: ClassVar[str]
    FILES: ClassVar[tuple[str, ...]]  # patterns for all that trainkit keeps in it

    @classmethod
    def at(cls, path: Path | str) -> bool:
        return Path(path, cls.RECORD).is_file()

    @classmethod
    def open(cls, path: Path | str) -> Self:
        folder = cls(Path(path).expanduser().absolute())
        if not cls.at(folder.path):
            reason = f"it has no {cls.RECORD}" if folder.path.exists() else "it does not exist"
            raise Mistake(f"{path} is not a {Path(cls.RECORD).stem} folder: {reason}. `trainkit runs` lists them.")
        version = folder.record.get("format")
        if not isinstance(version, int):
            raise Mistake(f"{folder.path / cls.RECORD} is damaged: it has no format version.")
        if version > FORMAT:
            raise Mistake(f"{path} has format {version}, and this trainkit reads up to {FORMAT}. Upgrade trainkit.")
        return folder

    @classmethod
    @contextmanager
    def create(cls, out: str | None, name: str, fill: Callable[[Self], None]) -> Iterator[Self]:
        """A new folder, locked. It appears only after `fill` has made it whole, so any kill leaves one that resumes."""
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{re.sub(r'[^A-Za-z0-9]+', '-', name)}_{secrets.token_hex(3)}"
        path = Path(out or OUTPUTS / stamp).expanduser().absolute()
        refuse_occupied(path)
        # An empty folder that the user made may be a mount point or their shell's own, so it is filled in place.
        draft = cls(path if path.exists() else path.with_name(f".{stamp}.partial"))
        with ExitStack() as stack:
            try:
                with naming(path, Mistake):
                    draft.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(draft.locked())
                if cls.at(draft.path):
                    raise occupied(path)
                fill(draft)
                with naming(path, Mistake):
                    try:
                        if draft.path != path:
                            draft.path.rename(path)
                    except OSError:
                        refuse_occupied(path)
                        raise
            except RunFailed as error:
                raise RunFailed(str(error).replace(str(draft.path), str(path))) from None
            finally:
                if draft.path != path:
                    shutil.rmtree(draft.path, ignore_errors=True)
            yield cls(path)

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def record(self) -> dict[str, Any]:
        """Any key may be missing. One that holds the wrong kind of thing is left out too."""
        record = read_json(self.path / self.RECORD)
        return {key: value for key, value in record.items() if isinstance(value, RECORDED.get(key, object))}

    def recorded(self, key: str) -> Any:
        """A part of the record that nothing can stand in for."""
        if key not in (record := self.record):
            raise Mistake(f"{shown(self.path / self.RECORD)} is damaged: it has no '{key}'.")
        return record[key]

    def owns(self, path: Path) -> bool:
        """Whether this place in the folder is trainkit's, taken yet or not."""
        name = path.relative_to(self.path).parts[0].lower()
        return any(fnmatch(name, pattern) for pattern in (self.RECORD, "code", ".*lock", *self.FILES))

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / self.RECORD, {"format": FORMAT} | record)

    @contextmanager
    def locked(self, wait: float = 1.0) -> Iterator[None]:
        """Makes this process the only writer. The system lets go of the lock when the process dies."""
        import filelock

        lock = filelock.FileLock(self.path / ".lock", thread_local=False)
        with naming(self.path, Mistake):
            try:
                lock.acquire(timeout=wait)  # a short wait, because `busy` holds it for an instant
            except filelock.Timeout:
                raise Mistake(f"{shown(self.path)} is in use by another process. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def busy(self) -> bool:
        import filelock

        try:
            with filelock.FileLock(self.path / ".lock", timeout=0):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # someone else's folder: all that is known is what its files say
            return True


class RunFolder(Folder):
    RECORD = "run.json"
    FILES = (
        "config.yaml",
        "data.json",
        "splits.npz",
        "metrics.json",
        "checkpoints",
        "train.log",
        "curves.png",
        "fit.png",
        "fit-profile*",
        "events.out.*",
    )

    @property
    def speed(self) -> dict[str, Any] | None:
        """The speed-ups that were chosen, if the record still has them."""
        speed = self.record.get("speed")
        return speed if isinstance(speed, dict) and isinstance(speed.get("threads"), int) else None

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def is_drawn(self) -> bool:
        """Whether it has been tested and has its pictures, as no trial but a winner has."""
        return (self.path / "curves.png").exists()

    @property
    def config(self) -> dict[str, Any]:
        """Read as plain YAML: nothing in a stored config is interpolated or run."""
        path = self.path / "config.yaml"
        try:
            config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (OSError, yaml.YAMLError) as error:
            raise Mistake(f"cannot read {path}: {error}") from None
        if not isinstance(config, dict):
            raise Mistake(f"{path} is damaged: it holds no config.")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        write(self.path / "config.yaml", to_yaml(config))

    @property
    def metrics(self) -> dict[str, Any]:
        """metrics.json, with a run whose process is gone shown as interrupted."""
        metrics = self._read_metrics()
        if metrics["status"] == "running" and not self.busy:
            metrics = self._read_metrics()  # it may have finished just now
            if metrics["status"] == "running":
                metrics["status"] = "interrupted"
        return metrics

    @property
    def sound_metrics(self) -> dict[str, Any]:
        """Empty if the file is damaged. The checkpoint holds all that is needed to write it again."""
        try:
            return self._read_metrics()
        except Mistake:
            return {}

    def _read_metrics(self) -> dict[str, Any]:
        needed = {"status": str, "epoch": int, "step": int, "best_epoch": object}
        try:
            return read_json(self.path / "metrics.json", needed)
        except Mistake as mistake:
            raise Mistake(f"{mistake} {MENDED}") from None

    def write_metrics(self, status: str, metrics: dict[str, Any]) -> None:
        write_json(self.path / "metrics.json", {"status": status} | metrics)

    def mark(self, status: str, error: str | None = None) -> None:
        """Changes the status alone."""
        kept = {key: value for key, value in self.sound_metrics.items() if key not in ("status", "error")}
        # `checkpointed` lets a resume tell a run that failed before its first save from one whose save has been lost.
        self.write_metrics(status, kept | ({"error": error, "checkpointed": self.last.exists()} if error else {}))

    def log(self, message: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        append(self.path / "train.log", "".join(f"{stamp}  {line}\n" for line in message.splitlines()))

    def sweep_up(self) -> None:
        """Removes what a kill in the middle of a write left behind."""
        for partial in [*self.path.glob(".*.partial"), *self.last.parent.glob(".*.partial")]:
            with suppress(OSError):
                partial.unlink()


class SweepFolder(Folder):
    RECORD = "sweep.json"
    FILES = ("journal.log", "leaderboard.csv", "best.yaml", "sweep.png", "errors.log", ".submitit")

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial_{number:03d}")

    @property
    def winner(self) -> RunFolder:
        number = self.record.get("winner")
        if not isinstance(number, int):
            raise Mistake(f"the sweep {shown(self.path)} has no winner yet. Finish it with `trainkit resume`.")
        return RunFolder.open(self.trial(number).path)


def open_run(path: Path | str) -> RunFolder:
    """A run, or the winner of a sweep."""
    return SweepFolder.open(path).winner if SweepFolder.at(path) else RunFolder.open(path)


def holder_of(path: Path) -> Folder | None:
    """The nearest run or sweep that an absolute path lies in. Another tool's run.json does not make one."""
    for place in path.parents:
        for folder in (RunFolder(place), SweepFolder(place)):
            if os.path.isfile(place / folder.RECORD) and _is_ours(folder):
                return folder
    return None


def _is_ours(folder: Folder) -> bool:
    with suppress(Mistake):
        if isinstance(folder.record.get("format"), int):
            return True
    return sum(os.path.exists(folder.path / name) for name in folder.FILES) >= 3  # its record is damaged


def find_runs(root: Path) -> Iterator[RunFolder]:
    for place, folders, files in os.walk(root):
        found = RunFolder.RECORD in files
        folders[:] = [] if found else sorted(name for name in folders if not name.startswith("."))
        if found:
            yield RunFolder(Path(place).absolute())


def occupied(path: Path) -> Mistake:
    return Mistake(f"out={shown(path)} already has files in it. Name another folder, or `trainkit resume` a run there.")


def refuse_occupied(path: Path) -> None:
    path = path.expanduser()
    with naming(path, Mistake):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise occupied(path)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML would leave 1e3 bare, and Hydra would read it back as a number.
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if re.match(r"[-+.]?\d", data) else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
