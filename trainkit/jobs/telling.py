"""A run's first and last words."""

from typing import Any

from torch.nn.parameter import is_lazy

from trainkit import console, devices
from trainkit.config.stored import storable
from trainkit.config.tree import COMPONENTS, Config, flatten
from trainkit.errors import counted
from trainkit.files import shown
from trainkit.jobs.advice import next_steps
from trainkit.jobs.parts import label
from trainkit.runs.folder import RunFolder, to_yaml
from trainkit.training.recipe import Recipe
from trainkit.training.reporter import Reporter
from trainkit.training.state import State


def header(config: Config, recipe: Recipe) -> list[str]:
    sizes = {p: p.numel() for p in recipe.task.trained().values() if not is_lazy(p)}
    frozen = sum(size for p, size in sizes.items() if not p.requires_grad)
    each = sum(sizes.values()) // config["folds"]
    size = f"{config['folds']} members of " * (config["folds"] > 1) + f"{each:,} parameters"
    processes = f" x {recipe.processes}" * (recipe.processes > 1)
    return [
        f"data    {recipe.data.name}: {_data(recipe)}",
        *(f"        {line}" for line in recipe.data.report),
        f"model   {label(config, 'model')}: {size}" + f", {frozen:,} frozen" * bool(frozen),
        *_folds(config, recipe),
        *recipe.notes,
        f"train   {_method(config)}; {_length(config, recipe)}",
        *(f"{'' if number else 'given':<8}{line}" for number, line in enumerate(_unasked(config, recipe))),
        f"device  {devices.describe(recipe.device)}{processes}, precision {config['precision']}",
    ]


def _data(recipe: Recipe) -> str:
    inputs, outputs = recipe.data.description.inputs, recipe.data.description.target.outputs()
    names = {name: name for name, split in recipe.splits.items() if not split.edges}
    names |= {"train": "in folds"} if len(names) < len(recipe.splits) else {}
    rows = ", ".join(f"{len(recipe.splits[split]):,} {name}" for split, name in names.items())
    sides = [f"{'x'.join(map(str, inputs.shape))} in"] * inputs.IS_TENSOR + [f"{outputs} out"] * bool(outputs)
    return "; ".join(filter(None, [rows or "its own loaders", ", ".join(sides)]))


def _folds(config: Config, recipe: Recipe) -> list[str]:
    if config["folds"] == 1:
        return []
    folded = "val" in recipe.splits and recipe.splits["val"].edges
    how = "each is validated on its own fold" if folded else "they share their rows, and differ by seed"
    return [f"folds   {how}; the answer is their average (folds=1 trains one)"]


def _method(config: Config) -> str:
    if config.has_own_module:
        return "the module's own steps and optimizers"
    optim = config["optim"]
    rate = f" at {optim['lr']:g}" if isinstance(optim.get("lr"), int | float) else ""
    more = [f"{key.replace('_', ' ')} {optim[key]}" for key in ("momentum", "weight_decay") if optim.get(key)]
    parts = [label(config, "loss"), label(config, "optim") + rate + f" with {' and '.join(more)}" * bool(more)]
    return ", ".join([*parts, label(config, "schedule"), *[f"ema {config['ema']}"] * bool(config["ema"])])


def _length(config: Config, recipe: Recipe) -> str:
    length = counted(recipe.epochs, "epoch")
    if recipe.most_steps:
        length = f"at most {counted(recipe.most_steps, 'step')}, in {length}"
    if recipe.splits:
        length += f", batch {recipe.batch_size:,}" + f" x {recipe.accumulate}" * (recipe.accumulate > 1)
    return f"{length}; " + (f"best by {recipe.monitor.name}" if recipe.monitor.name else "the last epoch is kept")


def _unasked(config: Config, recipe: Recipe) -> list[str]:
    """What a ported script would not have done by itself."""
    if not recipe.splits or not (config.has_own("model") or recipe.task.own_loss):
        return recipe.task.treatment() if config["data"].get("scale_target") == "log" else []
    lines = ["; ".join([f"inputs {recipe.data.description.inputs.treatment}", *recipe.task.treatment()])]
    if label(config, "schedule") == "onecycle":
        lines.append("the rate rises to optim.lr and then falls to almost 0 (schedule=constant changes that)")
    return lines


def opening(config: Config, state: State, reporter: Reporter, brief: bool) -> None:
    """`brief` leaves out the model's graph, which takes longer than a small trial does."""
    recipe, progress = state.recipe, state.progress
    assert reporter.board
    reporter.say("\n".join(header(config, recipe)))
    reporter.note(f"speed-ups: {recipe.speed}")
    if progress.step:
        reporter.say(f"resume  from step {progress.step:,}, after {progress.epoch:,} of {recipe.epochs:,} epochs")
    values = storable(config)
    reporter.board.log_text("config", to_yaml(values), state.next_point)
    settings = {key: value for key, value in flatten(values).items() if value not in (None, [], {})}
    settings = {key: value for key, value in settings.items() if not key.endswith("._target_")}
    for logger in reporter.loggers[bool(progress.step) :]:  # the board has them from its first process
        swept = logger is reporter.board and config.hparams
        logger.log_hyperparams(swept or {group: label(config, group) for group in COMPONENTS} | settings)
    x = state.example() if not brief and (not progress.step or progress.done) else None
    if x is not None and (reason := reporter.board.log_model(state.shown(), x)):
        reporter.note(f"the model's graph cannot be drawn: {reason}")


def closing(recipe: Recipe, metrics: dict[str, Any], tested: dict[str, float], reporter: Reporter) -> None:
    if metrics["epoch"] < recipe.epochs:
        reporter.say(f"stopped early, after epoch {metrics['epoch']}")
    # HParams shows each scalar's last value, which for the curves is not the best epoch's.
    names = {f"best/{recipe.monitor.name}": recipe.monitor.name} | {name: name for name in [*tested, console.SPEED]}
    reporter.log({tag: metrics[name] for tag, name in names.items() if name in metrics}, metrics["step"])
    reporter.note(console.metrics_table(metrics))


def results(folder: RunFolder, quiet: bool) -> None:
    if quiet:
        return
    metrics = folder.metrics
    rate = metrics.get(console.SPEED, 0)  # a callback may stop a run before its first step
    kept = "best epoch" if folder.record.get("monitor") else "kept epoch"
    first, last = min(v for name, v in metrics.items() if name.startswith("best_epoch")), metrics["best_epoch"]
    kept += f" {last:,}" if first == last else f"s {first:,} to {last:,}"
    console.say(f"\n{kept} of {metrics['epoch']:,}; {rate:,.0f} samples/s")
    for profile in folder.path.glob("fit-profile*.txt"):
        console.say(f"profile: {shown(profile)}")
    print(console.metrics_table(metrics), f"run: {shown(folder.path)}", sep="\n", flush=True)
    next_steps(folder.path, folder)
