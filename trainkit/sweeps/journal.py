"""The sweep's one Optuna study, in a file that all workers share: which trial is next, and how each has ended."""

import math
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import filelock
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from trainkit.config.space import Plan
from trainkit.config.tree import Values
from trainkit.errors import Mistake
from trainkit.files import naming, shown, write
from trainkit.runs.folder import RunFolder, SweepFolder

OWNER = "seat"  # the key under which a journal names a trial's worker
KEEP_ONE_IN = 4  # at each rung of successive halving
# Shares of a trial's epochs, after which it is judged. Any earlier, warm-up makes too high a rate look best.
RUNGS = (0.2, 0.4)
RANDOM_TRIALS = 8  # before TPE starts to model


@dataclass
class Trial:
    number: int
    settings: Values
    status: str  # running, finished, pruned or failed
    worker: str  # which worker of which launch has it
    metrics: dict[str, Any]
    error: str = ""
    diverged: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether it has its result. Any failure but divergence may have had a cause that has passed."""
        return self.status in ("finished", "pruned") or self.diverged


@contextmanager
def quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Journal:
    def __init__(self, folder: SweepFolder, plan: Plan) -> None:
        self.folder, self.plan, self.path = folder, plan, folder.path / "journal.log"
        # Optuna's own lock is a file that outlives a kill -9. This one is let go by the system.
        self.lock = filelock.FileLock(folder.path / ".journal.lock")
        if self.path.is_symlink():  # in someone else's sweep, it could point at any of the user's files
            raise Mistake(f"{shown(self.path)} is a link, which is not written through. Put the file in its place.")
        with self._writing():
            if self.path.exists() and not (content := self.path.read_bytes()).endswith(b"\n"):
                with self.path.open("r+b") as file:  # a full disk has cut the last record short
                    file.truncate(content.rfind(b"\n") + 1)
            self.storage = JournalStorage(JournalFileBackend(str(self.path), self.lock))  # type: ignore[arg-type]
            self.study = optuna.create_study(
                storage=self.storage,
                study_name="sweep",
                direction="maximize" if plan.mode == "max" else "minimize",
                pruner=optuna.pruners.SuccessiveHalvingPruner(1, KEEP_ONE_IN),
                load_if_exists=True,
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with quietly(), naming(self.path), self.lock:
            yield

    def _open(self, number: int) -> optuna.Trial:
        study = self.storage.get_study_id_from_name(self.study.study_name)
        return optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study, number))

    def trials(self) -> list[Trial]:
        return [_trial(frozen) for frozen in self.study.get_trials(deepcopy=False) if "trial" in frozen.user_attrs]

    def claim(self, worker: str) -> Trial | None:
        """An unfinished trial that no living worker has, or else a new one, or None when there is no more to do."""
        launch = worker.partition("/")[0]
        with self._writing():
            frozen = self.study.get_trials(deepcopy=False)
            for trial in (trial for trial in frozen if trial.state == TrialState.RUNNING):
                owner = trial.user_attrs.get("trial", {}).get(OWNER, "")
                run = self.folder.trial(trial.number)
                if (owner == worker or owner.partition("/")[0] != launch) and not (run.path.exists() and run.busy):
                    return self._take(self._open(trial.number), worker, frozen)
            return self._take(self.study.ask(), worker, frozen) if len(frozen) < self.plan.trials else None

    def _take(self, trial: optuna.Trial, worker: str, earlier: list[FrozenTrial]) -> Trial:
        plan, repeats = self.plan, len(self.plan.seeds) or 1
        index, repeat = divmod(trial.number, repeats)
        distributions = {key: _distribution(values) for key, values in plan.searched.items()}
        if trial.params.keys() != distributions.keys():
            params = (
                earlier[trial.number - repeat].params if repeat else self._sample(trial, index, distributions, earlier)
            )
            self.study.sampler = optuna.samplers.PartialFixedSampler(params, optuna.samplers.RandomSampler())
            for key, distribution in distributions.items():
                _suggest(trial, key, distribution)
        chosen = trial.params | {"seed": repeat}
        settings = {
            key: values["choices"][chosen[key]] if "choices" in values else chosen[key]
            for key, values in plan.space.items()
        }
        trial.set_user_attr("trial", {"settings": settings, OWNER: worker})
        return Trial(trial.number, settings, "running", worker, {})

    def _sample(
        self, trial: optuna.Trial, index: int, distributions: dict[str, BaseDistribution], earlier: list[FrozenTrial]
    ) -> Values:
        """A new setting. Choices are given as their positions."""
        sizes = [len(values.get("choices", ())) for values in self.plan.searched.values()]
        if self.plan.method == "grid":
            strides = [math.prod(sizes[position + 1 :]) for position in range(len(sizes))]
            return {key: index // stride % size for key, stride, size in zip(distributions, strides, sizes)}
        # Seeded for each setting, so that a resumed search does not draw its first ones again.
        draws = random.Random(f"{self.plan.seed}/{index}")
        seed, sampler = draws.getrandbits(32), optuna.samplers.RandomSampler(draws.getrandbits(32))
        if self.plan.method == "tpe" and index >= RANDOM_TRIALS:
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True, multivariate=False)  # type: ignore[assignment]
        frozen = self.study.get_trials(deepcopy=False)[trial.number]
        params = {key: sampler.sample_independent(self.study, frozen, key, kind) for key, kind in distributions.items()}
        params = {
            key: float(f"{value:.4g}") if _can_round(value, distributions[key]) else value
            for key, value in params.items()
        }
        taken = [other.params for other in earlier]
        while all(sizes) and params in taken:  # the same run again would tell nothing
            params = {key: draws.randrange(size) for key, size in zip(distributions, sizes)}
        return params

    def should_prune(self, number: int, epoch: int, epochs: int, score: float) -> bool:
        rungs = sorted({max(round(share * epochs), 1) for share in RUNGS})
        # Past half-way, stopping a trial saves too little.
        if not self.plan.prune or epoch not in rungs or 2 * epoch > epochs:
            return False
        with self._writing():
            trial = self._open(number)
            trial.report(score, KEEP_ONE_IN ** rungs.index(epoch))  # the steps at which Optuna has its rungs
            return trial.should_prune()

    def end(self, number: int, status: str, metrics: dict[str, Any], error: str = "", diverged: bool = False) -> None:
        with self._writing():
            frozen = self.study.get_trials(deepcopy=False)[number]
            if frozen.state != TrialState.RUNNING:
                return
            trial = self._open(number)
            trial.set_user_attr("end", {"status": status, "metrics": metrics, "error": error, "diverged": diverged})
            if status == "finished":
                self.study.tell(trial, metrics[self.plan.monitor or ""])
            else:  # TPE learns from a pruned trial and ignores a failed one, and divergence is worth learning from
                self.study.tell(trial, state=TrialState.PRUNED if status == "pruned" or diverged else TrialState.FAIL)

    def reopen_failed(self) -> None:
        """Makes each failed trial an unfinished one again, for the Journals that are opened after this.

        Optuna cannot do that, so its records are edited. Their length stays, as a cluster's jobs may still be reading.
        """
        failed = (
            rb'(?m)^(\{"op_code": ?\d+, ?"worker_id": ?"[^"]*", ?"trial_id": ?\d+, ?"state": ?)%d' % TrialState.FAIL
        )
        with self._writing():
            content, count = re.subn(failed, rb"\g<1>%d" % TrialState.RUNNING, self.path.read_bytes())
            if count:
                write(self.path, content)

    def mend_metrics(self) -> None:
        """Writes each trial's metrics.json again, if it is damaged."""
        for trial in self.trials():
            run = self.folder.trial(trial.number)
            if trial.metrics and RunFolder.at(run.path) and not run.sound_metrics:
                run.write_metrics(trial.status, trial.metrics)

    def fail_trial_of(self, worker: str, reason: str) -> bool:
        """Ends the trial of a worker that has died. False if it had none."""
        trial = next((trial for trial in self.trials() if trial.worker == worker and trial.status == "running"), None)
        if trial:
            self.end(trial.number, "failed", {}, reason)
            if RunFolder.at(self.folder.trial(trial.number).path):
                self.folder.trial(trial.number).mark("failed", reason)
        return trial is not None


def _trial(frozen: FrozenTrial) -> Trial:
    ended = frozen.user_attrs["end"] if frozen.state.is_finished() else {"status": "running", "metrics": {}}
    begun = frozen.user_attrs["trial"]
    return Trial(frozen.number, begun["settings"], worker=begun[OWNER], **ended)


def _distribution(values: Values) -> BaseDistribution:
    if "choices" in values:
        count = len(values["choices"])
        return IntDistribution(0, count - 1) if values.get("ordered") else CategoricalDistribution(list(range(count)))
    kind: Any = (
        IntDistribution if isinstance(values["low"], int) and isinstance(values["high"], int) else FloatDistribution
    )
    return kind(values["low"], values["high"], log=values["log"])


def _suggest(trial: optuna.Trial, key: str, distribution: Any) -> None:
    if isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(key, distribution.choices)
    else:
        suggest: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
        suggest(key, distribution.low, distribution.high, log=distribution.log)


def _can_round(value: Any, distribution: BaseDistribution) -> bool:
    """Four digits can be read and typed again."""
    return (
        isinstance(distribution, FloatDistribution) and distribution.low <= float(f"{value:.4g}") <= distribution.high
    )
