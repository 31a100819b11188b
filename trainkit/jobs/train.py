"""A whole run: config, data, model, fit, report."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from trainkit import console
from trainkit.config.build import build
from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.errors import Interrupted, Mistake, RunFailed
from trainkit.files import shown
from trainkit.jobs import ranks, report, store
from trainkit.jobs.options import Options
from trainkit.runs import checkpoints, kept
from trainkit.runs.folder import RunFolder, open_run
from trainkit.training import devices, pictures, speed
from trainkit.training.fit import fit
from trainkit.training.isolation import isolated
from trainkit.training.learner import Hooks
from trainkit.training.reporter import Reporter
from trainkit.training.setup import Setup
from trainkit.training.state import State


def train(config: Config, options: Options) -> RunFolder:
    """Starts a run. Whatever is wrong with the config or the data is raised before a folder exists."""
    with isolated(), memory_advice(), no_exit(), UserCode(config).importable() as code, ranks.joined(config) as team:
        setup = build(config, team, options.loaded)
        setup.speed = speed.choose(setup, options.cores_each(config))
        start_from_init(config, setup)
        with options.stop.on_signals(), store.new_run(config, setup, code) as folder:
            run(config, setup, code, folder, None, options)
        report.results(folder, options.quiet or team.rank > 0)
    return folder


def run(
    config: Config, setup: Setup, code: UserCode, folder: RunFolder, checkpoint: dict[str, Any] | None, options: Options
) -> None:
    """Takes a run from `checkpoint`, or from its start, to its end: fit, keep the best, test it, draw it."""
    if ranks.must_start(config, setup.ranks):
        return ranks.start(config, folder, options)
    torch.set_num_threads(setup.speed["threads"])
    setup.data = setup.data.to(setup.device, devices.room_for_data(setup.device))
    state, writes = State(setup, checkpoint), setup.ranks.rank == 0
    progress = state.progress

    def save(state: State) -> None:
        if writes:
            store.add_code(folder, code)
            store.save(folder, state)

    with ending(folder if writes else None, state, options), memory_advice(), no_exit():
        first_step = progress.step + 1 if progress.step else 0
        with Reporter(setup, folder.path if writes else None, first_step, options.quiet) as reporter:
            report.opening(config, setup, progress, reporter, brief=not options.final)
            if not progress.done:
                fit(setup, state, reporter, Hooks(save, options.stop, options.prune), folder.path)
            save(state)
            if reporter.board and state.best:
                setup.model.load_state_dict(state.best)
                metrics = progress.metrics()
                if options.final and "test" in setup.data.splits:
                    metrics |= setup.predictor.score(setup.data.splits["test"], "test")
                report.closing(setup, metrics, reporter)
                if options.final:
                    pictures.draw(setup, progress, folder.path, reporter.board)
                store.add_code(folder, code)
                folder.write_metrics("pruned" if progress.pruned else "finished", metrics)


def start_from_init(config: Config, setup: Setup) -> None:
    if config["init"]:
        # Only weights are read, so no code of that run's is ever run.
        source = open_run(config["init"])
        outcome = checkpoints.load_what_fits(setup.model, source)
        setup.notes.append(f"init    {outcome}{kept.other_meanings(source, setup.data.description)}")


@contextmanager
def ending(folder: RunFolder | None, state: State, options: Options) -> Iterator[None]:
    """Records how a run ended, if it ended badly."""
    if folder is None:
        yield
        return
    try:
        yield
    except (Interrupted, KeyboardInterrupt):
        with suppress(RunFailed):
            folder.mark("interrupted")
        if not options.quiet:
            step = folder.sound_metrics.get("step", 0)
            console.say(f"stopped at step {step}. Continue with:\n  {console.command('resume', folder.path)}")
        raise
    except Exception as error:
        # last.ckpt stays as it is: the present weights may be the trouble. The best ones are still worth having.
        with suppress(RunFailed):
            store.save_best(folder, state)
            folder.write_metrics("failed", state.progress.metrics())
        with suppress(RunFailed):
            folder.mark("failed", str(error) if isinstance(error, RunFailed | Mistake) else repr(error))
        error.add_note(f"The run is in {shown(folder.path)}")
        raise


@contextmanager
def no_exit() -> Iterator[None]:
    """A sys.exit() in the user's code would end an unfinished run with no word, and perhaps with status 0."""
    try:
        yield
    except SystemExit as error:
        raise RunFailed(f"the run's code called sys.exit({error.code!r}).") from None


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
        ):
            raise
        raise RunFailed(
            "out of memory. Lower batch_size, and raise accumulate to keep the same effective batch. "
            "Or use a smaller model."
        ) from None
