"""A long-lived process that imports and loads the data once, and then checks configs and runs trials.

It trusts what it reads: the command that started it has judged the plan and every trial's folder.
"""

import gc
import queue
import threading
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

from trainkit import streams
from trainkit.config import stored
from trainkit.config.tree import Config, Values, flatten
from trainkit.errors import Diverged, Interrupted, Mistake, RunFailed
from trainkit.files import append
from trainkit.jobs.options import Options
from trainkit.processes import Message, Parent
from trainkit.runs.folder import RunFolder, SweepFolder
from trainkit.startup import own_the_process, slow_imports
from trainkit.sweeps.stored import Elders, read_plan, trial_config

MOVABLE = ("device.type", "data.path", "data.test_path")  # what a resumed sweep passes on to its unfinished trials


class Worker:
    def __init__(self) -> None:
        self.parent = Parent()
        self.options = Options(quiet=True, final=False, loaded={})
        self.tasks: queue.Queue[Message] = queue.Queue()

    def serve(self) -> None:
        def listen() -> None:
            for message in self.parent:
                self.options.stop.signal = self.options.stop.signal or message.get("signal", 0)
                self.tasks.put(message)

        threading.Thread(target=listen, daemon=True).start()
        with streams.tolerant(), self.options.stop.on_signals():
            own_the_process()
            with slow_imports(lightning=True):  # while the first task is on its way
                import trainkit.jobs.resume  # noqa: F401
                from trainkit.training.isolation import once_each
            warnings.showwarning = once_each(warnings.showwarning)  # and not again for each trial
            try:
                while "signal" not in (task := self.tasks.get()):
                    self.parent.send(done=getattr(self, task.pop("do"))(**task))
            except Interrupted:
                pass
            except (Mistake, RunFailed) as error:
                self.parent.send(fatal=list(error.args), mistake=isinstance(error, Mistake))
                return
        self.parent.send(stopped=self.options.stop.signal)

    def check(self, values: Values, places: list[str | None], chosen: list[str]) -> Message:
        from trainkit.jobs.check import check

        root, copy, data_of = (Path(place) if place else None for place in places)
        config = Config(values, code=root, stored_code=copy, data_of=data_of, origin=lambda key: "sweep")
        config.chose = lambda: set(chosen)
        try:
            return vars(check(config, self.options))
        except Mistake as mistake:
            return {"mistake": list(mistake.args)}
        except Exception:  # the trial will meet it again, and fail alone
            return {"crash": traceback.format_exc()}

    def work(self, sweep: str, worker: str, cores: int, own: bool) -> None:
        from trainkit.sweeps.journal import Journal

        folder = SweepFolder.open(sweep)
        plan = read_plan(folder)
        journal, elders = Journal(folder, plan), Elders(folder, plan)
        while not self.options.stop.signal and (trial := journal.claim(worker)):
            self.parent.send(claimed=trial.number)
            run = folder.trial(trial.number)
            try:
                config = trial_config(folder, plan, trial.settings, trusted=True)
                config.vouched = own  # --trust holds for one command
                config.data_of = elders.of(config, journal.trials())

                def prune(epoch: int, epochs: int, score: float, number: int = trial.number) -> bool:
                    if epoch % (epochs // 100 + 1) == 0:
                        self.parent.send(trial=number, epoch=epoch, score=score)
                    return journal.should_prune(number, epoch, epochs, score)

                self._run(run, config, replace(self.options, cores=cores, prune=prune))
                journal.end(trial.number, run.metrics["status"], run.metrics)
            except Exception as error:
                known = isinstance(error, Mistake | RunFailed)
                if not known:
                    append(folder.path / "errors.log", f"trial {trial.number}\n{traceback.format_exc()}\n")
                reason = str(error) if known else f"{type(error).__name__}: {error}"
                journal.end(trial.number, "failed", {}, reason, isinstance(error, Diverged))
            self.parent.send(ended=trial.number)
            gc.collect()
        if self.options.stop.signal:
            raise Interrupted(self.options.stop.signal)

    def finish(self, sweep: str, number: int, settings: Values, own: bool) -> None:
        """Gives the winner what the other trials never get: its test scores and its pictures."""
        folder = SweepFolder.open(sweep)
        plan = read_plan(folder)
        run = folder.trial(number)
        # A winner that has both needs no last.ckpt, which may have been deleted to save space.
        if run.last.exists() or not run.is_drawn:
            config = replace(trial_config(folder, plan, settings, trusted=True), vouched=own)
            self._run(run, config, replace(self.options, final=True))

    def _run(self, run: RunFolder, config: Config, options: Options) -> None:
        from trainkit.config.overrides import Override
        from trainkit.jobs.resume import resume
        from trainkit.jobs.train import train

        if not RunFolder.at(run.path):
            config.values["out"] = str(run.path)
            train(config, options)
            return
        moved = [Override(key, value) for key, value in flatten(config.values).items() if key in MOVABLE]
        own, changes = stored.changed(stored.open_config(RunFolder.open(run.path), trusted=True), moved)
        own.hparams = config.hparams
        resume(run, own, changes, options)


if __name__ == "__main__":
    Worker().serve()
