"""Continues a stored run in place."""

from typing import Any

from trainkit import console
from trainkit.config import stored
from trainkit.config.build import build
from trainkit.config.tree import Config, Values
from trainkit.config.usercode import importable
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.jobs import ranks, report, store
from trainkit.jobs.options import Options
from trainkit.jobs.train import memory_advice, run, start_from_init
from trainkit.runs import checkpoints, trust
from trainkit.runs.folder import RunFolder
from trainkit.runs.provenance import now, versions
from trainkit.training import devices, speed
from trainkit.training.isolation import isolated
from trainkit.training.setup import Setup


def resume(folder: RunFolder, config: Config, changes: Values, options: Options) -> None:
    """`config` is the run's own, with `changes` applied. Nothing is written until all is known to be in order."""
    device = config["device"]
    if "device.type" not in changes and device["type"] in ("gpu", "mps") and devices.lacks(device["type"], "32"):
        console.say(f"this machine has no {device['type']}, so the run continues on the CPU")
        changes["device.type"], device["type"] = [device["type"], "cpu"], "cpu"
    with (
        isolated(),
        memory_advice(),
        importable(config),
        ranks.joined(config) as team,
        ranks.on_first(team, folder.locked),
    ):
        checkpoint, complete = ranks.ask_first(team, lambda: look_at(folder, config, options))
        if complete and set(changes) <= {"device.type"}:
            if not options.quiet and team.rank == 0:
                more = console.command("resume", folder.path, f"epochs={2 * config['epochs']}")
                console.say(f"this run has finished. To train it further:\n  {more}")
            return
        if checkpoint and checkpoint["progress"]["pruned"] and options.final:  # a trial, resumed by itself
            checkpoint["progress"] |= {"done": False, "pruned": False}
        setup = build(config, team, options.loaded)
        record = folder.record
        stored.refuse_other_data(folder, setup.data.fingerprint)
        # The same speed-ups give the same bits. Another device needs its own.
        moved = record["device"] != devices.describe(setup.device) or {"threads", "device.count"} & set(changes)
        setup.speed = speed.choose(setup, options.cores_each(config)) if moved else record["speed"]
        setup.speed["threads"] = setup.threads or min(setup.speed["threads"], options.cores)  # on a smaller machine
        if not checkpoint:
            start_from_init(config, setup)
        with options.stop.on_signals():
            if team.rank == 0:
                note_resume(folder, config, setup, changes, checkpoint)
            run(config, setup, folder, checkpoint, options)
        report.results(folder, options.quiet or team.rank > 0)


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
    return checkpoint, checkpoint is not None and is_complete(folder, config, checkpoint, options)


def is_complete(folder: RunFolder, config: Config, checkpoint: dict[str, Any], options: Options) -> bool:
    progress = checkpoint["progress"]
    begun = progress["epoch"] + bool(progress["position"])
    if config["epochs"] < begun:
        raise Mistake(f"epochs={config['epochs']} is the new total, but the run is already at epoch {begun}.")
    ended = ("finished",) if options.final else ("finished", "pruned")
    if not progress["done"] or progress["epochs"] != config["epochs"] or folder.metrics["status"] not in ended:
        return False
    try:
        checkpoints.load(folder.best)
    except Mistake:
        return False
    return not options.final or (folder.path / "curves.png").exists()


def note_resume(
    folder: RunFolder, config: Config, setup: Setup, changes: Values, checkpoint: dict[str, Any] | None
) -> None:
    record = folder.record
    folder.sweep_up()
    if changes:
        # --trust holds for one command: a stranger's run does not become the user's own by being resumed.
        own = trust.is_known(folder.config, folder.code, record.get("cwd"))
        store.write_config(folder, config, record.get("cwd"), vouch=own)
    step = checkpoint["global_step"] if checkpoint else 0
    record["resumes"].append({"at": now(), "step": step, "changes": changes, "versions": versions()})
    folder.write_record(record | {"device": devices.describe(setup.device), "speed": setup.speed})
    folder.mark("running")
