"""The first half of fine-tuning. An untrained head's gradients would undo much of what a backbone has learned."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainkit import console
from trainkit.config.sources import root_values, shipped
from trainkit.config.tree import Config
from trainkit.jobs.options import Options
from trainkit.jobs.recipe import start_from
from trainkit.runs.folder import RunFolder
from trainkit.training.recipe import Recipe

EPOCHS, RATE = 40, 0.003
KEPT = ("data", "loss", "compute_loss", "seed", "precision", "folds", "fast", "threads", "vars", "sweep")


def with_trained_head(
    config: Config, recipe: Recipe, options: Options, train: Callable[[Config, Options], RunFolder]
) -> Recipe:
    """`recipe`, starting from a frozen run on the same rows. That takes seconds, since its features are cached."""
    if not options.quiet and recipe.ranks.rank == 0:
        console.say("training the head first, on the frozen backbone's features")
    with tempfile.TemporaryDirectory() as scratch:
        values = root_values() | {key: config[key] for key in KEPT if key in config.values}
        values |= {
            "model": config["model"] | {"finetune": False},
            "device": config["device"] | {"count": 1, "nodes": 1},
        }
        values |= {
            "optim": shipped("optim")["adam"] | {"lr": RATE, "groups": []},
            "schedule": shipped("schedule")["onecycle"],
        }
        values |= {"epochs": EPOCHS, "batch_size": "auto", "out": str(Path(scratch, "head"))}
        frozen = replace(config, values=copy.deepcopy(values), chose=lambda: {"model"}, vouched=False)
        head = train(frozen, Options(quiet=True, final=False, cores=options.cores, stop=options.stop))
        note = f"init    a head that was trained on the frozen backbone, to {head.record['monitor']} "
        notes = (note + console.cell(head.metrics[head.record["monitor"]]), *recipe.notes)
        return replace(start_from(str(head.path), recipe), notes=notes)
