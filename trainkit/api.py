"""The same verbs as the command line, for scripts and notebooks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from trainkit import streams
from trainkit.config import stored
from trainkit.config.compose import Composer, parse_all
from trainkit.config.gate import foreign_targets
from trainkit.config.overrides import Override
from trainkit.config.tree import Config
from trainkit.errors import Mistake, RunFailed
from trainkit.files import house_matplotlib, shown
from trainkit.jobs.options import Options
from trainkit.runs import migration, outputs
from trainkit.runs.folder import RunFolder, SweepFolder, open_run, refuse_occupied
from trainkit.startup import slow_imports

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from trainkit.jobs.explain import Explanation
    from trainkit.jobs.predictions import Predictions
    from trainkit.jobs.trained import Trained

__all__ = ["Mistake", "Run", "RunFailed", "Sweep", "check", "explain", "load", "lr_find", "resume", "sweep", "train"]


class Run:
    """A stored run. Its model is loaded when first needed."""

    def __init__(self, folder: RunFolder, trust: bool = False) -> None:
        self._folder, self._config = folder, stored.open_config(folder, trust)
        self.path = folder.path

    def __repr__(self) -> str:
        return f"Run({shown(self.path)!r}, {self.metrics['status']})"

    @property
    def metrics(self) -> dict[str, Any]:
        return self._folder.metrics

    @property
    def config(self) -> dict[str, Any]:
        return migration.config(self._folder.config, self._folder)

    @cached_property
    def _trained(self) -> "Trained":
        with slow_imports():
            from trainkit.jobs.trained import Trained

        return Trained(self._folder, self._config)

    def _with(self, overrides: Sequence[str]) -> "tuple[Trained, list[Override]]":
        return self._trained.moved(parse_all(overrides))

    def _predictions(self, inputs: Any, overrides: Sequence[str], decided: bool = False) -> "Predictions":
        trained, rest = self._with(overrides)
        return trained.predict(inputs, rest, decided)

    @cached_property
    def model(self) -> "nn.Module":
        """A plain module with the best weights, on the CPU and in eval mode. It takes what `preprocess` gives."""
        return self._trained.model()

    @cached_property
    def preprocess(self) -> "nn.Module":
        """Turns raw inputs into the model's."""
        return self._trained.plain().preprocess

    @property
    def classes(self) -> list[str]:
        return self._trained.description.target.classes

    def predict(self, inputs: Any, *overrides: str) -> "np.ndarray":
        """A class, or a value in the target's own units, for each row of a file, folder, DataFrame or array."""
        return self._predictions(inputs, overrides, decided=True).values()

    def probabilities(self, inputs: Any, *overrides: str) -> "np.ndarray":
        """(rows, classes), in the order of `classes`."""
        if self._trained.description.target.TASK == "regression":
            raise Mistake("this run predicts a quantity, which has no probabilities. Use predict.")
        return self._predictions(inputs, overrides).probabilities()

    def predict_csv(self, inputs: Any, output: str | Path | BinaryIO, *overrides: str, only: str | None = None) -> int:
        """Writes what `trainkit predict` does, and returns the number of rows."""
        target = (
            outputs.for_predictions(output, self._folder, inputs)
            if isinstance(output, str | Path)
            else nullcontext(output)
        )
        predictions = self._predictions(inputs, overrides)
        with target as file:
            predictions.write_csv(file, only)
        return len(predictions.answers)

    def evaluate(self, inputs: Any = None, *overrides: str) -> dict[str, float]:
        """Scores the test split, or labelled `inputs`: a file, a folder, a DataFrame or an (x, y) pair."""
        trained, rest = self._with(overrides)
        return trained.evaluate(inputs, rest)

    def explain(self, inputs: Any = None, *overrides: str) -> "Explanation":
        """What the model uses and where it fails, on held-out rows or on labelled `inputs`. It writes in the run."""
        house_matplotlib()
        with slow_imports():
            from trainkit.jobs.explain import explain

        trained, rest = self._with(overrides)
        return explain(trained, inputs, rest)

    def export(self, path: str | Path | None = None, format: str | None = None, *overrides: str) -> Path:
        """Writes a standalone model, `onnx` or `pt2`, and checks it against this one."""
        with slow_imports():  # the exporters import much as they go
            from trainkit.jobs.export import export

            trained, rest = self._with(overrides)
            return export(trained, path, format, rest)


@dataclass
class Sweep:
    path: Path
    leaderboard: list[dict[str, Any]]  # a row for each trial, best first
    best: Run


@contextmanager
def _unattended() -> Iterator[None]:
    """Training has its folder, and so needs neither a reader for what it prints nor a home."""
    house_matplotlib()
    with streams.tolerant():
        yield


@_unattended()
def train(
    *overrides: str,
    config_dir: str | None = None,
    config_name: str | None = None,
    quiet: bool = False,
    trust: bool = False,
) -> Run:
    """Trains, as in `train("model=lenet", "epochs=3")`. Raises Mistake before training, and RunFailed during it."""
    config = Composer(config_dir, config_name, trust).compose(parse_all(overrides), overrides)
    _refuse_early(config)
    with _training_imports(config):
        from trainkit.jobs.train import train

    return Run(train(config, Options(quiet)), trust=True)


def _training_imports(config: Config) -> AbstractContextManager[None]:
    alone = config["device"]["count"] == config["device"]["nodes"] == 1
    return slow_imports(True, may_compile=config["compile"] or not alone or bool(foreign_targets(config.values)))


def _refuse_early(config: Config) -> None:
    """What can be refused of a single run before torch is imported."""
    if config["sweep"]["space"] or any(argument.lstrip("+").startswith("sweep") for argument in config.arguments):
        raise Mistake("this describes a sweep. Add -m to run it (in Python, call trainkit.sweep).")
    if "Basic" not in config.launcher["_target_"]:
        raise Mistake("hydra/launcher is for sweeps. For a sweep of one trial, add -m and 'seed=choice(0)'.")
    if config["out"] and config["device"]["nodes"] == config["device"]["count"] == 1:
        refuse_occupied(Path(config["out"]))


def check(*overrides: str, config_dir: str | None = None, config_name: str | None = None, trust: bool = False) -> str:
    """Validates a config, tries one batch, and returns the report. It writes no run."""
    config = Composer(config_dir, config_name, trust).compose(parse_all(overrides))
    house_matplotlib()
    with _training_imports(config):
        from trainkit.jobs.check import check

    return "\n".join(check(config, Options()).report)


def lr_find(
    *overrides: str,
    picture: str | Path | None = None,
    config_dir: str | None = None,
    config_name: str | None = None,
    trust: bool = False,
) -> float:
    """Suggests an `optim.lr`, and draws loss against rate into `picture`, if one is named. It writes no run."""
    config = Composer(config_dir, config_name, trust).compose(parse_all(overrides))
    house_matplotlib()
    with _training_imports(config):
        from trainkit.jobs.lr_find import lr_find

    return lr_find(config, Path(picture).expanduser() if picture else None)


def load(path: str | Path, trust: bool = False) -> Run:
    """Opens a run, or the winner of a sweep. `trust` allows the code that someone else's run names."""
    return Run(open_run(path), trust)


def explain(path: str | Path, inputs: Any = None, *overrides: str, trust: bool = False) -> "Explanation":
    """`load(path).explain(inputs)`"""
    return load(path, trust).explain(inputs, *overrides)


@_unattended()
def resume(path: str | Path, *overrides: str, quiet: bool = False, trust: bool = False) -> Run | Sweep:
    """Continues a run or a sweep in place."""
    options = Options(quiet, trust)
    if SweepFolder.at(path):
        from trainkit.sweeps.job import resume_sweep

        sweep_folder = SweepFolder.open(path)
        return _swept(sweep_folder, resume_sweep(sweep_folder, overrides, options))
    folder = RunFolder.open(path)
    config, changes = stored.changed(stored.open_config(folder, trust), parse_all(overrides))
    with _training_imports(config):
        from trainkit.jobs.resume import resume

    resume(folder, config, changes, options)
    return Run(folder, trust=True)  # its code has just been run


@_unattended()
def sweep(
    *overrides: str,
    config_dir: str | None = None,
    config_name: str | None = None,
    quiet: bool = False,
    trust: bool = False,
) -> Sweep:
    """Sweeps, as in `sweep("optim.lr=1e-2,1e-3", "seed=0,1,2")`."""
    from trainkit.sweeps.job import start_sweep

    return _swept(*start_sweep(overrides, Composer(config_dir, config_name, trust), Options(quiet, trust)))


def _swept(folder: SweepFolder, leaderboard: list[dict[str, Any]]) -> Sweep:
    return Sweep(folder.path, leaderboard, Run(folder.winner, trust=True))  # its code has just been run
