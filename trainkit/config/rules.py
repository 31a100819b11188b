"""What each key's value may be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    text: str
    allows: Callable[[Any], bool]
    choices: tuple[str, ...] = ()

    def __or__(self, other: "Rule") -> "Rule":
        text = f"{self.text}, or {other.text}"
        return Rule(text, lambda value: self.allows(value) or other.allows(value), self.choices + other.choices)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def whole(low: int, high: int = 2**31 - 1) -> Rule:
    limit = f" to {high:,}" if high < 2**31 - 1 else " up"
    return Rule(f"a whole number from {low}{limit}", lambda value: type(value) is int and low <= value <= high)


def one_of(*choices: str) -> Rule:
    text = choices[0] if len(choices) == 1 else f"one of {', '.join(choices)}"
    return Rule(text, lambda value: str(value) in choices, choices)


def list_of(item: Rule, least: int = 0, most: int = 10_000) -> Rule:
    size = f"{least} items" if least == most else "items"
    return Rule(
        f"a list of {size}, each {item.text}",
        lambda value: isinstance(value, list) and least <= len(value) <= most and all(map(item.allows, value)),
    )


NULL = Rule("null", lambda value: value is None)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str))
MAPPING = Rule("a mapping of keys to values", lambda value: isinstance(value, dict))
COMPONENT = Rule("a mapping with a _target_", lambda value: isinstance(value, dict) and "_target_" in value)
POSITIVE = Rule("a number above 0", lambda value: _is_number(value) and value > 0)
NOT_NEGATIVE = Rule("a number from 0 up", lambda value: _is_number(value) and value >= 0)
SHARE = Rule("a number from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1)
COUNT = whole(1)
SEED = Rule("a whole number from 0 up", lambda value: type(value) is int and 0 <= value < 2**63)
NAMES = TEXT | list_of(TEXT)
PATTERN = Rule("a pattern such as backbone.*", lambda value: type(value) in (str, int))
GROUP = Rule(
    "a mapping such as {match: '*.bias', weight_decay: 0}",
    lambda value: isinstance(value, dict) and (PATTERN | list_of(PATTERN, 1)).allows(value.get("match")),
)
COLUMN_TYPES = ("number", "category", "boolean", "date", "time", "text", "image")
METRICS: tuple[str, ...] = ("loss", "accuracy", "top5", "f1", "auroc", "precision", "recall", "average_precision")
METRICS += ("iou", "log_loss", "rmse", "mae", "r2")
BALANCED = "balanced"
INSIDE = Rule("a number above 0 and below 1", lambda value: SHARE.allows(value) and value > 0)

RULES: dict[str, Rule] = {
    "epochs": COUNT,
    "batch_size": COUNT | one_of("full", "auto"),
    "seed": SEED,
    "precision": one_of("32", "64", "bf16", "16"),
    "accumulate": COUNT,
    "clip_norm": POSITIVE | NULL,
    "clip_value": POSITIVE | NULL,
    "monitor": TEXT._replace(choices=tuple(f"val/{name}" for name in METRICS)) | NULL,
    "monitor_mode": one_of("min", "max") | NULL,
    "compute_loss": COMPONENT | NULL,
    "metrics": MAPPING,
    "freeze": list_of(PATTERN),
    "ema": INSIDE._replace(text="a decay above 0 and below 1") | NULL,
    "threshold": INSIDE | one_of("f1", "accuracy"),  # precision and recall are each best at one end
    "folds": whole(1, 100) | one_of("auto"),
    "vars": MAPPING,
    "patience": COUNT | NULL,
    "init": TEXT | NULL,
    "out": TEXT | NULL,
    "fast": FLAG,
    "compile": FLAG,
    "threads": whole(1, 1024) | NULL,
    "save_every": NOT_NEGATIVE,
    "log_every": COUNT | NULL,
    "report_every": COUNT | NULL,
    "callbacks": list_of(COMPONENT),
    "trainer": MAPPING,
    "device.type": one_of("auto", "cpu", "gpu", "mps"),
    "device.count": whole(1, 256),
    "device.nodes": COUNT,
    "sweep.method": one_of("grid", "random", "tpe"),
    "sweep.trials": whole(1, 100_000) | NULL,
    "sweep.workers": whole(1, 1024) | NULL,
    "sweep.prune": FLAG,
    "sweep.seed": SEED,
    "sweep.space": MAPPING,
    "data.val_size": SHARE | NULL,
    "data.test_size": SHARE | NULL,
    "data.split_seed": SEED,
    "data.augment": MAPPING._replace(text="flip, shift, [flip,shift], or a mapping such as {flip: true, shift: 2}"),
    "data.augment.flip": FLAG,
    "data.augment.shift": whole(0),
    "data.path": TEXT | NULL,
    "data.test_path": TEXT | NULL,
    "data.target": NAMES | NULL,
    "data.task": one_of("classification", "regression", "multilabel") | NULL,
    "data.scale_target": FLAG | one_of("auto", "log"),
    "data.label_separator": Rule("text", lambda value: isinstance(value, str) and value != "") | NULL,
    "data.collate": TEXT | COMPONENT | NULL,
    "data.size": whole(2, 4096) | NULL,
    "data.function": TEXT | COMPONENT,
    "data.ignore": NAMES | NULL,
    "data.missing": NAMES | NULL,
    "data.not_missing": NAMES | NULL,
    "data.types": MAPPING,
    "data.split": one_of("auto", "random", "time", "group"),
    "data.header": whole(0, 20) | one_of("auto"),
    "data.split_by": TEXT | NULL,
    "data.encoding": TEXT | NULL,
    "data.decimal": one_of("point", "comma") | NULL,
    "data.dayfirst": FLAG | NULL,
    "data.sheet": TEXT | NULL,
    "data.image_root": TEXT | NULL,
    "data.workers": whole(0, 256),
    "model.out_features": COUNT | NULL,
    "model.hidden": COUNT | list_of(COUNT) | NULL,
    "model.dropout": SHARE | NULL,
    "model.features": whole(1, 16) | NULL,
    "model.embedding": whole(0, 1024),
    "model.image": TEXT,
    "model.text": TEXT,
    "model.finetune": FLAG,
    "model.width": COUNT,
    "model.blocks": list_of(COUNT, 1, 8),
    "model.layers": list_of(COMPONENT, 1),
    "loss.label_smoothing": SHARE,
    "loss.weight": list_of(NOT_NEGATIVE) | one_of(BALANCED) | NULL,
    "loss.reduction": one_of("mean", "sum"),
    "loss.delta": POSITIVE,
    "optim.groups": list_of(GROUP),
    "optim.lr": POSITIVE,
    "optim.betas": list_of(SHARE, 2, 2),
    "optim.eps": NOT_NEGATIVE,
    "optim.weight_decay": NOT_NEGATIVE,
    "optim.momentum": SHARE,
    "optim.nesterov": FLAG,
    "optim.alpha": SHARE,
    "optim.max_iter": COUNT,
    "optim.history_size": COUNT,
    "optim.line_search_fn": one_of("strong_wolfe") | NULL,
    "schedule.interval": one_of("step", "epoch"),
    "schedule.warmup": SHARE,
    "schedule.final": NOT_NEGATIVE,
    "schedule.step_size": COUNT | NULL,
    "schedule.gamma": POSITIVE,
    "schedule.factor": SHARE,
    "schedule.patience": whole(0),
    "schedule.min_lr": NOT_NEGATIVE,
}
# Where an option wants something narrower than its group does.
RULES_BY_OPTION = {
    ("slnn", "model.hidden"): COUNT | NULL,
    ("mlp", "model.hidden"): COUNT | list_of(COUNT),
    ("digits", "data.size"): whole(4, 256),
    ("curve", "data.size"): whole(2, 4096),
    ("table", "data.target"): TEXT | list_of(TEXT, 1),
    ("arrays", "data.target"): TEXT | NULL,
    **{(option, "data.path"): TEXT for option in ("table", "images", "arrays")},
}

# Trainer options that trainkit sets itself, and what to use instead.
OWNED = {
    "max_epochs": "epochs",
    "precision": "precision",
    "accelerator": "device",
    "devices": "device.count",
    "strategy": "device.count",
    "plugins": "device and precision",
    "use_distributed_sampler": "device.count",
    "num_nodes": "device.nodes",
    "accumulate_grad_batches": "accumulate",
    "gradient_clip_val": "clip_norm or clip_value",
    "gradient_clip_algorithm": "clip_norm or clip_value",
    "callbacks": "callbacks",
    "default_root_dir": "out",
    "enable_checkpointing": "save_every",
    "log_every_n_steps": "log_every",
    "barebones": "fast",
}
