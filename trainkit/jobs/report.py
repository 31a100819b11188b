"""A run's first and last words."""

from typing import Any

import torch

from trainkit import console
from trainkit.config.parts import label
from trainkit.config.stored import storable
from trainkit.config.tree import COMPONENTS, Config, flatten
from trainkit.errors import counted
from trainkit.files import shown
from trainkit.jobs.advice import next_steps
from trainkit.runs.folder import RunFolder, to_yaml
from trainkit.training import devices
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter
from trainkit.training.setup import Setup


def header(config: Config, setup: Setup) -> list[str]:
    data, description = setup.data, setup.data.description
    rows = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
    width = description.out_features
    outputs = f"{width:,} classes" if description.classes else counted(width, "value")
    parameters = sum(p.numel() for p in setup.model.parameters())
    processes = f" x {setup.processes}" * (setup.processes > 1)
    batch = f"{setup.batch_size:,}" + (f" x {setup.accumulate}" if setup.accumulate > 1 else "")
    rate = f" at {config['optim']['lr']:g}" if isinstance(config["optim"].get("lr"), int | float) else ""
    return [
        f"data    {data.name}: {rows}; {'x'.join(map(str, description.in_shape))} in, {outputs} out",
        *(f"        {line}" for line in data.report),
        f"model   {label(config, 'model')}: {parameters:,} parameters",
        *setup.notes,
        f"train   {label(config, 'loss')}, {label(config, 'optim')}{rate}, {label(config, 'schedule')}; "
        f"{counted(setup.epochs, 'epoch')}, batch {batch}; best by {setup.monitor}",
        f"device  {devices.describe(setup.device)}{processes}, precision {config['precision']}",
    ]


def opening(config: Config, setup: Setup, progress: Progress, reporter: Reporter, brief: bool) -> None:
    """`brief` leaves out the model's graph, which takes longer than a small trial does."""
    reporter.say("\n".join(header(config, setup)))
    reporter.note(f"speed-ups: {setup.speed}")
    if progress.step:
        reporter.say(f"resume  from step {progress.step:,}, after {progress.epoch:,} of {setup.epochs:,} epochs")
    if not reporter.board:
        return
    values = storable(config)
    reporter.board.log_text("config", to_yaml(values), progress.step + bool(progress.step))
    if not progress.step:
        settings = {key: value for key, value in flatten(values).items() if value not in (None, [], {})}
        settings = {key: value for key, value in settings.items() if not key.endswith("._target_")}
        for logger in reporter.loggers:
            logger.log_hyperparams(config.hparams or {group: label(config, group) for group in COMPONENTS} | settings)
    if not brief and (not progress.step or progress.done):
        x = setup.predictor.inputs(next(setup.data.splits["train"].read([torch.tensor([0, 0])]))[0])
        if reason := reporter.board.log_model(setup.model, x):
            reporter.note(f"the model's graph cannot be drawn: {reason}")


def closing(setup: Setup, metrics: dict[str, Any], reporter: Reporter) -> None:
    if metrics["epoch"] < setup.epochs:
        reporter.say(f"stopped early, after epoch {metrics['epoch']}")
    # HParams shows each scalar's last value, which for the curves is not the best epoch's.
    scalars = {name: value for name, value in metrics.items() if name.startswith("test/") or name.endswith("second")}
    reporter.log(scalars | {f"best/{setup.monitor}": metrics[setup.monitor]}, metrics["step"])
    reporter.note(console.metrics_table(metrics))


def results(folder: RunFolder, quiet: bool) -> None:
    if quiet:
        return
    metrics = folder.metrics
    rate = metrics.get("train/samples_per_second", 0)  # a callback may stop a run before its first step
    console.say(f"\nbest epoch {metrics['best_epoch']:,} of {metrics['epoch']:,}; {rate:,.0f} samples/s")
    print(console.metrics_table(metrics), f"run: {shown(folder.path)}", sep="\n", flush=True)
    next_steps(folder.path, folder)
