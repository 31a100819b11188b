"""A whole run: config, data, model, fit, report."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from trainkit import console
from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.errors import Interrupted, Mistake, RunFailed
from trainkit.files import shown
from trainkit.jobs import ranks, saving, telling
from trainkit.jobs.guard import explained, guarded
from trainkit.jobs.head import with_trained_head
from trainkit.jobs.options import Options
from trainkit.jobs.parts import is_tuned
from trainkit.jobs.recipe import make_recipe
from trainkit.runs.folder import RunFolder
from trainkit.training import fit, pictures
from trainkit.training.callbacks import Around, Judge, Saver
from trainkit.training.recipe import Recipe
from trainkit.training.reporter import Reporter
from trainkit.training.state import State


def train(config: Config, options: Options) -> RunFolder:
    """Starts a run. Whatever is wrong with the config or the data is raised before a folder exists."""
    with guarded(config) as code, ranks.joined(config) as team:
        recipe = make_recipe(config, options, team)
        if is_tuned(config) and not config["init"]:
            recipe = with_trained_head(config, recipe, options, train)
        with options.stop.on_signals(), saving.new_run(config, recipe, code) as folder:
            run(config, recipe, code, folder, None, options)
        telling.results(folder, options.quiet or team.rank > 0)
    return folder


def run(
    config: Config,
    recipe: Recipe,
    code: UserCode,
    folder: RunFolder,
    checkpoint: dict[str, Any] | None,
    options: Options,
) -> None:
    """Takes a run from `checkpoint`, or from its start, to its end: fit, keep the best, test it, draw it."""
    if ranks.must_start(config, recipe.ranks):
        return ranks.start(config, folder, options)
    torch.set_num_threads(recipe.speed["threads"])
    recipe = recipe.on_device()
    state, reporter, writes = saving.state_of(recipe, checkpoint), Reporter(recipe), recipe.ranks.rank == 0

    def save(state: State) -> None:
        if writes:
            saving.save(folder, state, code)

    with ending(folder if writes else None, state, options), explained(), reporter:
        if writes:
            reporter.write_to(folder.path, state.next_point, folder.log, fit.own_loggers(recipe), options.quiet)
            telling.opening(config, state, reporter, brief=not options.final)
        if not state.progress.done:
            state.fit(
                Around(Saver(state, save, options.stop), Judge(state, reporter, options.prune), reporter), folder.path
            )
        save(state)
        state.load_best()
        if writes:
            saving.save_best(folder, state)  # an ensemble has its final scores only now
        tested = state.test(reporter.board, folder.path) if options.final else {}
        # A module may log its test scores under the names of its validation scores.
        tested = {f"test/{name}" if name in state.progress.latest else name: value for name, value in tested.items()}
        metrics = state.progress.metrics() | tested
        if reporter.board:
            telling.closing(recipe, metrics, tested, reporter)
            if options.final:
                pictures.draw(state, folder.path, reporter.board)
            saving.add_code(folder, code)
            folder.write_metrics("pruned" if state.progress.pruned else "finished", metrics)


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
            saving.save_best(folder, state)
            folder.write_metrics("failed", state.progress.metrics())
        with suppress(RunFailed):
            folder.mark("failed", str(error) if isinstance(error, RunFailed | Mistake) else repr(error))
        error.add_note(f"The run is in {shown(folder.path)}")
        raise
