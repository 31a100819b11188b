"""Continues a stored run in place."""

from typing import Any

from trainkit import console, devices
from trainkit.config.tree import Config, Values
from trainkit.errors import Mistake, listing
from trainkit.files import naming, shown
from trainkit.jobs import ranks, saving, telling
from trainkit.jobs.guard import guarded
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import make_recipe
from trainkit.jobs.train import run
from trainkit.runs import checkpoints, kept, migration, trust
from trainkit.runs.folder import FORMAT, RunFolder
from trainkit.runs.provenance import now, versions
from trainkit.training.progress import Progress
from trainkit.training.recipe import Recipe


def resume(folder: RunFolder, config: Config, changes: Values, options: Options) -> None:
    """`config` is the run's own, with `changes` applied. Nothing is written until all is known to be in order."""
    device = config["device"]
    if "device.type" not in changes and device["type"] in ("gpu", "mps") and devices.lacks(device["type"], "32"):
        console.say(f"this machine has no {device['type']}, so the run continues on the CPU")
        changes["device.type"], device["type"] = [device["type"], "cpu"], "cpu"
    with guarded(config) as code, ranks.joined(config) as team, ranks.on_first(team, folder.locked):
        checkpoint, complete = ranks.ask_first(team, lambda: look_at(folder, config, options))
        if complete and set(changes) <= {"device.type"}:
            if not options.quiet and team.rank == 0:
                budget = checkpoint and checkpoint["progress"].get("most_steps")
                key, total = ("trainer.max_steps", budget) if budget else ("epochs", config["epochs"])
                more = console.command("resume", folder.path, f"{key}={2 * total}")
                console.say(f"this run has finished. To train it further:\n  {more}")
            return
        budget = config["trainer"].get("max_steps", -1)
        if checkpoint and "epochs" in changes and 0 < budget <= checkpoint["global_step"]:
            raise Mistake(f"the run has taken its {budget:,} steps. To train it further, raise trainer.max_steps.")
        if checkpoint and checkpoint["progress"]["pruned"] and options.final:  # a trial, resumed by itself
            checkpoint["progress"] |= {"done": False, "pruned": False}
        record = folder.record | {"speed": folder.speed}
        # The same speed-ups give the same bits. Another device needs its own.
        here = devices.choose(device["type"], str(config["precision"]), device["count"], team.local)
        if record.get("device") != devices.describe(here) or {"threads", "device.count"} & set(changes):
            record["speed"] = None
        if "trainer.max_steps" in changes and "epochs" not in changes:
            config.chose = lambda: set(config.values) - {"epochs"}
            record["at"] = (checkpoint["epoch"], checkpoint["global_step"]) if checkpoint else (0, 0)
            record.pop("monitor", None)  # so that a module's epoch is measured again
        recipe = make_recipe(config, options, team, record, init=not checkpoint)
        added = checkpoint["state_dict"].keys() - recipe.model.state_dict().keys() if checkpoint else ()
        if added and not config.has_own_module:
            raise Mistake(
                f"the run cannot be continued: its model gained {listing(sorted(added), 3)} while it trained. "
                f"{checkpoints.START_ANEW}"
            )
        with options.stop.on_signals():
            if team.rank == 0:
                note_resume(folder, config, recipe, changes, checkpoint)
            run(config, recipe, code, folder, checkpoint, options)
        telling.results(folder, options.quiet or team.rank > 0)


def last_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """None for a run that was killed before its first save, and so starts again."""
    if not folder.last.exists():
        return None
    checkpoint = checkpoints.load(folder.last)
    if "progress" not in checkpoint:
        raise Mistake(f"the checkpoint {shown(folder.last)} holds weights alone, and no state to resume from.")
    return checkpoint


def look_at(folder: RunFolder, config: Config, options: Options) -> tuple[dict[str, Any] | None, bool]:
    checkpoint = last_checkpoint(folder)
    # A trial with no result yet can always start again: the sweep could not be finished otherwise.
    if not checkpoint and options.final and was_saved(folder):
        raise Mistake(f"{shown(folder.last)} is missing, so the run cannot be continued. {checkpoints.START_ANEW}")
    return checkpoint, checkpoint is not None and is_complete(folder, config, checkpoint, options)


def was_saved(folder: RunFolder) -> bool:
    """Whether a run that has no last.ckpt once had one."""
    metrics = folder.sound_metrics
    if metrics.get("status") == "failed":  # a failure writes its step and its best weights, but no last.ckpt
        return bool(metrics.get("checkpointed"))
    return bool(metrics["step"]) if metrics else folder.best.exists()


def is_complete(folder: RunFolder, config: Config, checkpoint: dict[str, Any], options: Options) -> bool:
    progress = checkpoint["progress"]
    begun = progress["epoch"] + bool(progress["position"])
    if config["epochs"] < begun:
        raise Mistake(f"epochs={config['epochs']} is the new total, but the run is already at epoch {begun}.")
    budget = config["trainer"].get("max_steps", -1)
    if progress.get("most_steps") not in (None, budget) and 0 < budget <= progress["step"]:
        raise Mistake(
            f"trainer.max_steps={budget} is the new total, but the run is already at step {progress['step']}."
        )
    ended = ("finished",) if options.final else ("finished", "pruned")
    metrics = folder.sound_metrics
    whole = metrics.get("status") in ended and progress["best"].keys() <= metrics.keys() and kept.is_whole(folder)
    if not progress["done"] or progress["epochs"] != config["epochs"] or not whole:
        return False
    try:
        checkpoints.load(folder.best)
    except Mistake:
        return False
    return not options.final or folder.is_drawn


def note_resume(
    folder: RunFolder, config: Config, recipe: Recipe, changes: Values, checkpoint: dict[str, Any] | None
) -> None:
    record, upgrade = folder.record, migration.is_old(folder)
    folder.sweep_up()
    if changes or upgrade:
        # --trust holds for one command: a stranger's run does not become the user's own by being resumed.
        saving.write_config(folder, config, record.get("cwd"), vouch=trust.is_own(folder))
    if upgrade or not kept.is_whole(folder):
        kept.store(folder, recipe.data)
    if not checkpoint and folder.best.exists():
        with naming(folder.best):
            folder.best.replace(folder.best.with_name("best.before-restart.ckpt"))
    progress = Progress(**checkpoint["progress"]) if checkpoint else Progress(recipe.epochs)
    resumes = [
        *record.get("resumes", []),
        {"at": now(), "step": progress.step, "changes": changes, "versions": versions()},
    ]
    folder.write_record(record | saving.settled(recipe) | {"format": FORMAT, "resumes": resumes})
    folder.write_metrics("running", progress.metrics())
