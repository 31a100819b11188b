"""The first stage of validation: keys, types and ranges, with no torch and no data."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainkit.config.overrides import Override
from trainkit.config.rules import (
    COLUMN_TYPES,
    COMPONENT,
    MAPPING,
    METRICS,
    NOT_NEGATIVE,
    OWNED,
    RULES,
    RULES_BY_OPTION,
    Rule,
    one_of,
)
from trainkit.config.sources import option_of, root_values, shipped
from trainkit.config.tree import COMPONENTS, GROUPS, MAY_BE_LEFT_OUT, Config, Values, flatten
from trainkit.errors import nearest

MISSING, AUTO = "???", "auto"
DEFAULT_SHIFT = 2
SYNONYMS = {
    "learning_rate": "lr",
    "optimizer": "optim",
    "scheduler": "schedule",
    "dataset": "data",
    "criterion": "loss",
}
# What takes the place of the keys that Hydra's templates have.
INSTEAD = {
    "ckpt_path": "`trainkit resume RUN`",
    "debug": "`trainkit check`",
    "hparams_search": "sweep=tpe",
    "logger": "trainer.logger",
    "tags": "vars",
}


def validate(config: Config, given: Sequence[Override] = (), skip: Collection[str] = ()) -> list[str]:
    """Every problem with `config`, whose shorthands and paths are brought to their one full form on the way."""
    _normalise(config.values)
    plainly_set = {override.key for override in given if not override.prefix}
    problems = list(_top_level(config))
    for group in GROUPS[:-1]:
        if group not in skip and isinstance(config.values.get(group), dict):
            problems += _group(config, group, plainly_set)
    return problems


def _normalise(values: Values) -> None:
    if isinstance(values.get("callbacks"), dict):  # one callback, or several by name as Hydra's templates have them
        named = values["callbacks"]
        values["callbacks"] = [named] if "_target_" in named else [node for node in named.values() if node]
    if isinstance(values.get("freeze"), str | int):
        values["freeze"] = [values["freeze"]]
    if isinstance(values.get("init"), str):
        values["init"] = str(Path(values["init"]).expanduser().absolute())
    model: Any = values.get("model")
    data = values.get("data")
    for key in ("image", "text") if isinstance(model, dict) and option_of("model", model.get("_target_")) else ():
        # Anything that looks like a path is one, so that a folder that has gone is never looked for on the hub.
        if isinstance(name := model.get(key), str) and (name.startswith(("/", ".", "~")) or Path(name).is_dir()):
            model[key] = str(Path(name).expanduser().absolute())
    if not isinstance(data, dict):
        return
    augment = data.get("augment")
    names = ["flip", "shift"] if augment is True else [augment] if isinstance(augment, str) else augment or []
    if isinstance(names, list) and all(name in ("flip", "shift") for name in names):
        data["augment"] = {"flip": "flip" in names, "shift": DEFAULT_SHIFT * ("shift" in names)}
    option = option_of("data", data.get("_target_"))
    for key in ("path", "test_path", "image_root", *["target"] * (option == "arrays")):
        if isinstance(data.get(key), str) and data[key] != MISSING:
            path = Path(data[key]).expanduser()
            if option or path.exists():  # the `path` of a user's own Dataset may be something else
                data[key] = str(path.absolute())


def _top_level(config: Config) -> Iterator[str]:
    known = [*root_values(), *GROUPS[:-1]]
    for key in dict.fromkeys([*known, *config.values]):
        if key not in config.values:
            if (
                key in MAY_BE_LEFT_OUT
                and (config.has_own_module or config.values.get("compute_loss"))
                and config.settled
            ):
                continue
            yield f"'{key}' is missing ({config.origin(key)}), and cannot be removed. Set it to another value."
        elif key not in known:
            # Name the key as it was typed, and look for it in every group: `lr` most likely means optim.lr.
            for typed in flatten({key: config[key]}):
                candidates = [*flatten({name: config.values.get(name) for name in known}), *GROUPS]
                yield _unknown(config, typed, candidates)
        elif key in GROUPS and not isinstance(config[key], dict):
            yield f"'{key}' must be a mapping ({config.origin(key)}). Choose one with `override /{key}:` in `defaults`."
        elif key == "trainer" and isinstance(config[key], str):
            yield f"'trainer' holds Lightning's keys ({config.origin(key)}). For hardware, set device and device.count."
        elif key not in GROUPS:
            yield from _check(config, key, config[key], RULES[key])
    metrics = config["metrics"] if MAPPING.allows(config.values.get("metrics")) else {}
    for name, node in metrics.items():
        yield from _check(config, f"metrics.{name}", node, COMPONENT)
    if "loss" in metrics:
        yield f"'metrics.loss' needs another name ({config.origin('metrics.loss')})."
    # Only code can say what else is reported.
    if isinstance(monitor := config.values.get("monitor"), str) and not config.values.get("compute_loss"):
        names = one_of(*(f"{split}/{name}" for split in ("val", "train") for name in (*METRICS, *metrics)))
        if isinstance(config.values.get("model"), dict) and option_of("model", config["model"].get("_target_")):
            yield from _check(
                config, "monitor", monitor, names._replace(text="a val/ or train/ metric, such as val/loss")
            )
    for key in config["trainer"] if MAPPING.allows(config.values.get("trainer")) else ():
        if key == "_target_":
            yield f"trainkit makes the Trainer itself. Remove 'trainer._target_' ({config.origin('trainer._target_')})."
        if key in OWNED:
            yield f"trainkit sets 'trainer.{key}' itself ({config.origin(f'trainer.{key}')}). Use {OWNED[key]} instead."


def _group(config: Config, group: str, plainly_set: set[str]) -> Iterator[str]:
    node, options = config[group], shipped(group)
    target = node.get("_target_")
    if group in COMPONENTS and not isinstance(target, str):
        yield f"'{group}._target_' must be a dotted name, such as net.Net ({config.origin(group)})."
        return
    option = option_of(group, target) if group in COMPONENTS else next(iter(options))
    # The arguments of a user's own class are checked against its signature, in the second stage.
    own = option in (None, "custom", AUTO)
    defaults = (
        (options["custom"] if group in ("data", "optim") else {})
        if option in (None, "custom")
        else options[option or ""]
    )
    defaults = defaults | ({"interval": None} if group == "schedule" else {})
    for name, value in node.items():
        key = f"{group}.{name}"
        if value == MISSING:
            yield f"'{key}' is required. Set it, as in {key}={'net.Net' if name == '_target_' else '...'}."
        elif name in defaults and name != "_target_":
            yield from _check(config, key, value, RULES_BY_OPTION.get((option or "", key), RULES[key]))
            if key == "data.types" and isinstance(value, dict):
                for column, kind in value.items():
                    yield from _check(config, f"{key}.{column}", kind, one_of(*COLUMN_TYPES))
            elif key == "optim.groups" and RULES[key].allows(value):
                for number, each in enumerate(value):
                    for part in (part for part in each if f"optim.{part}" in RULES):
                        allowed = NOT_NEGATIVE if part == "lr" else RULES[f"optim.{part}"]
                        yield from _check(config, f"{key}.{number}.{part}", each[part], allowed)
            elif key == "data.augment" and isinstance(value, dict):
                for part, setting in value.items():
                    if rule := RULES.get(f"{key}.{part}"):
                        yield from _check(config, f"{key}.{part}", setting, rule)
                    else:
                        yield _unknown(config, f"{key}.{part}", [f"{key}.flip", f"{key}.shift"])
        elif name != "_target_" and not own:
            candidates = [f"{group}.{known}" for known in defaults if known not in ("_target_", "interval", "groups")]
            # torch's classes take more arguments than the files list. Those may be added, and are checked later.
            more = str(target).startswith("torch.") and not nearest(SYNONYMS.get(name, name), defaults, 0.75)
            if not more or key in plainly_set:
                hint = f" To pass another of {target}'s arguments, write +{key}." if more else ""
                yield _unknown(config, key, candidates, f"{option} takes", hint)


def _check(config: Config, key: str, value: Any, rule: Rule) -> Iterator[str]:
    if not rule.allows(value):
        close = nearest(str(value), rule.choices) if isinstance(value, str) else None
        shown = (
            {None: "null", True: "true", False: "false"}[value] if value is None or type(value) is bool else repr(value)
        )
        yield f"'{key}' must be {rule.text}, not {shown} ({config.origin(key)})." + f" Did you mean '{close}'?" * bool(
            close
        )


def _unknown(config: Config, key: str, candidates: list[str], owner: str = "", hint: str = "") -> str:
    parts = [SYNONYMS.get(part, part) for part in key.split(".")]
    leaves = {candidate.rpartition(".")[2]: candidate for candidate in reversed(candidates)}
    leaf = nearest(parts[-1], leaves, 0.75 if len(parts) == 1 else 0.6)
    close = leaves[leaf] if leaf and (owner or parts[-1] == leaf) else None
    if not owner:
        close = nearest(".".join(parts), candidates, 0.8) or close or nearest(".".join(parts), candidates)
        close = close or (leaves[leaf] if leaf else None)
    elif not close and parts[-1] in root_values():
        close = parts[-1]
    if parts[0] in INSTEAD:
        advice = f"Use {INSTEAD[parts[0]]} instead."
    elif close:
        advice = f"Did you mean '{close}'?"
    elif owner:
        advice = f"{owner} {', '.join(reversed(leaves)) or 'no keys'}.{hint}"
    else:
        advice = "`--cfg job` shows the keys."
    return f"unknown key '{key}' ({config.origin(key)}). {advice}"
