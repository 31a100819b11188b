"""What a run writes into its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainkit import devices
from trainkit.config.gate import foreign_targets
from trainkit.config.stored import storable
from trainkit.config.tree import COMPONENTS, Config
from trainkit.config.usercode import UserCode
from trainkit.data.splits import Inherited
from trainkit.files import write
from trainkit.jobs import ranks
from trainkit.jobs.parts import is_tuned, label
from trainkit.runs import checkpoints, kept, trust
from trainkit.runs.folder import RunFolder
from trainkit.runs.provenance import provenance
from trainkit.training.fold_state import FoldState
from trainkit.training.module_state import ModuleState
from trainkit.training.progress import Progress
from trainkit.training.recipe import FoldRecipe, ModuleRecipe, Recipe, TaskRecipe
from trainkit.training.state import State
from trainkit.training.task_state import TaskState


@contextmanager
def new_run(config: Config, recipe: Recipe, code: UserCode) -> Iterator[RunFolder]:
    """The run's folder, locked, with all that a resume needs already in it. The first rank alone makes it."""

    def fill(folder: RunFolder) -> None:
        for name, content in code.read().items():
            write(folder.code / name, content)
        write_config(folder, config, str(Path.cwd()), config.vouched)
        kept.store(folder, recipe.data)
        folder.write_metrics("running", Progress(recipe.epochs).metrics())
        if config["init"] or is_tuned(config):  # so that a resume does not need the other run
            checkpoints.save(folder.last, state_of(recipe, None).last_checkpoint())
        record = {
            "choices": config.choices | {group: label(config, group) for group in COMPONENTS},
            **settled(recipe),
            "resumes": [],
        }
        folder.write_record(provenance(config.arguments) | record)

    with ranks.on_first(recipe.ranks, lambda: RunFolder.create(config["out"], label(config, "model"), fill)) as folder:
        code.copy = folder.code  # an edit from now on must not reach an import that is yet to come
        yield folder


def settled(recipe: Recipe) -> dict[str, Any]:
    """What a run's record holds of its recipe."""
    y = recipe.data.splits["train"].y if recipe.data.splits else None
    return {
        "targets": None if y is None else Inherited.mark(y.numpy()),
        "device": devices.describe(recipe.device),
        "data_fingerprint": recipe.data.fingerprint,
        "batch_size": recipe.batch_size,
        "monitor": recipe.monitor.name,
        "monitor_mode": recipe.monitor.mode,
        "speed": recipe.speed,
    }


def state_of(recipe: Recipe, checkpoint: dict[str, Any] | None) -> State:
    if isinstance(recipe, ModuleRecipe):
        return ModuleState(recipe, checkpoint)
    if isinstance(recipe, FoldRecipe):
        return FoldState(recipe, checkpoint)
    assert isinstance(recipe, TaskRecipe)
    return TaskState(recipe, checkpoint)


def add_code(folder: RunFolder, code: UserCode) -> None:
    """Copies the files that were first imported while training, by a name that no import statement gives."""
    added = {name: content for name, content in code.read().items() if not (folder.code / name).exists()}
    if not added or not trust.is_own(folder):
        return
    try:
        for name, content in added.items():
            write(folder.code / name, content)
    finally:
        trust.remember(folder.config, folder.code, folder.record.get("cwd"))


def write_config(folder: RunFolder, config: Config, cwd: str | None, vouch: bool) -> None:
    values = storable(config)
    if vouch and foreign_targets(values):
        trust.remember(values, folder.code, cwd)  # first: a kill in between must not leave the run untrusted
    folder.write_config(values)


def save(folder: RunFolder, state: State, code: UserCode) -> None:
    add_code(folder, code)
    checkpoints.save(folder.last, state.last_checkpoint())
    save_best(folder, state)
    folder.write_metrics("running", state.progress.metrics())


def save_best(folder: RunFolder, state: State) -> None:
    if not state.best_is_saved and (best := state.best_checkpoint()):
        checkpoints.save(folder.best, best)
        state.best_is_saved = True
