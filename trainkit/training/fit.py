"""Hands a Learner to Lightning's Trainer."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from trainkit.training.devices import Ranks
from trainkit.training.learner import Hooks, Learner
from trainkit.training.reporter import Reporter
from trainkit.training.setup import Setup
from trainkit.training.state import State


class Started(LightningEnvironment):
    """Ranks that are already running and connected. Lightning must neither start any nor guess at a cluster."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_port(self) -> int:
        return 0  # Lightning would open a socket to find a free one

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank  # to Lightning, each rank is a node with one device

    def teardown(self) -> None:
        pass


def make_trainer(setup: Setup, folder: Path | None = None) -> pl.Trainer:
    device, world = setup.device, setup.ranks.world
    options: dict[str, Any] = {
        "logger": False,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in setup.callbacks),
        "inference_mode": False,  # tensors made while validating may be kept and trained with
    } | setup.trainer
    if world > 1 and folder:
        # A user's model may leave a layer out of some steps. Buffers are shared when they matter: before scoring.
        options["strategy"] = DDPStrategy(find_unused_parameters=setup.own_code, broadcast_buffers=False)
        options["num_nodes"] = world
    return pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=[Started(setup.ranks)],
        max_epochs=setup.epochs,
        callbacks=list(setup.callbacks),
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in setup.callbacks),
        use_distributed_sampler=False,
        default_root_dir=folder,
        **options,
    )


def check_limits(setup: Setup) -> list[str]:
    """Trainer options that leave no batch to run. Lightning finds them only once the run has begun, if at all."""
    options, counts = setup.trainer, {"train": len(setup.batches().steps)}
    counts |= {"val": len(setup.scoring("val"))} if "val" in setup.data.splits else {}
    problems = ["trainer.max_steps=0 leaves nothing to train."] * (options.get("max_steps") == 0)
    for split, count in counts.items():
        limit = options.get(key := f"limit_{split}_batches")
        if limit is not None:
            counts[split] = int(limit * count) if isinstance(limit, float) and limit <= 1 else min(int(limit), count)
            if not counts[split] and (limit or split == "train"):  # 0 turns validation off
                problems.append(f"trainer.{key}={limit} leaves none of the {count} batches. Raise it.")
    interval = options.get("val_check_interval")
    if isinstance(interval, int) and interval > counts["train"] > 0 and options.get("check_val_every_n_epoch", 1):
        problems.append(
            f"trainer.val_check_interval={interval} is more than an epoch's {counts['train']} steps. "
            "Lower it, or count across epochs with trainer.check_val_every_n_epoch=null."
        )
    return problems


def fit(setup: Setup, state: State, reporter: Reporter, hooks: Hooks, folder: Path) -> None:
    """Trains from where `state` stands to the end, or raises Interrupted after saving."""
    trainer = make_trainer(setup, folder)
    trainer.loggers = reporter.attach(trainer.loggers)
    # Lightning's own handler would end the run on SIGTERM with nothing saved.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    loop, progress = trainer.fit_loop, state.progress
    for counter in (loop.epoch_progress.current, loop.epoch_progress.total):
        counter.load_state_dict(dict.fromkeys(counter.state_dict(), progress.epoch))
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = progress.step
    loop.epoch_loop._batches_that_stepped = progress.step
    try:
        trainer.fit(Learner(setup, state, reporter, hooks))
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns it into exit status 1
            raise KeyboardInterrupt from None
        raise
    finally:
        setup.model.to(setup.device)  # Lightning leaves it on the CPU
