"""A sweep's config: the keys that vary, and the config that each of their settings gives."""

import copy
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainkit.config import overrides
from trainkit.config.compose import Composer, parse_all, referred_to, resolve
from trainkit.config.interpolation import environment, escaped
from trainkit.config.overrides import Override
from trainkit.config.sources import root_values
from trainkit.config.tree import Config, Values
from trainkit.config.validate import validate
from trainkit.errors import Mistake, Problems

MAX_GRID, MAX_GROUP_CHOICES = 10_000, 500
UNSWEEPABLE = ("out", "monitor", "monitor_mode", "sweep", "hydra", "device")


@dataclass
class Plan:
    """Plain data, so that a sweep resumes from its folder alone, whatever has become of the YAML files."""

    # For each key {"choices": [...]} or {"low", "high", "log"}, and "group" where it chooses a config group.
    space: dict[str, Values]
    bases: list[Values]  # for each choice of the swept groups: {"groups", "choices", "values"}, not yet resolved
    method: str
    trials: int
    workers: int | None
    prune: bool
    seed: int
    launcher: Values | None  # None runs on this machine
    monitor: str | None = None
    mode: str | None = None  # of the monitor
    env: dict[str, str | None] = field(default_factory=dict)  # what each ${oc.env:NAME} gave when it was first read

    @property
    def seeds(self) -> list[int]:
        """The seeds that every setting runs with. Searching over them would only find a lucky one."""
        return self.space.get("seed", {}).get("choices", [])

    @property
    def searched(self) -> dict[str, Values]:
        return {key: values for key, values in self.space.items() if key != "seed"}

    @property
    def size(self) -> float:
        """How many different trials there are."""
        return math.prod(len(values["choices"]) if "choices" in values else math.inf for values in self.space.values())

    def set_trials(self, trials: int | None) -> None:
        repeats = len(self.seeds) or 1
        self.trials = int(min(math.ceil(trials / repeats) * repeats if trials else self.size, self.size))

    def holds(self, settings: Any) -> bool:
        """Whether `settings` is a point of the space."""

        def fits(value: Any, values: Values) -> bool:
            if "choices" in values:
                return value in values["choices"]
            return isinstance(value, int | float) and values["low"] <= value <= values["high"]

        same_keys = isinstance(settings, dict) and settings.keys() == self.space.keys()
        return same_keys and all(fits(settings[key], values) for key, values in self.space.items())

    def config(
        self,
        settings: Values,
        origin: Callable[[str], str] = lambda key: "sweep",
        admit: Callable[[Values], Values] = lambda values: values,
        live: bool = True,
    ) -> Config:
        """`admit` sees the resolved values before they are validated. Only if `live` is the environment read."""
        groups = {key: value for key, value in settings.items() if self.space[key].get("group")}
        base = next(base for base in self.bases if base["groups"] == groups)
        values = copy.deepcopy(base["values"])
        values |= {key: value for key, value in root_values().items() if key not in values}  # a plan may be older
        given = [
            Override(key, value, self.space[key].get("prefix", ""))
            for key, value in settings.items()
            if key not in groups
        ]
        for override in given:
            overrides.apply(values, override)
        values["monitor"] = escaped(self.monitor) or values.get("monitor")
        used = referred_to(values)
        arguments = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
        ]
        with environment(self.env, live):
            values = resolve(values)
        config = Config(admit(values), dict(base["choices"]), arguments, origin, hparams=settings)
        config.chose = lambda: {*base.get("chosen", values), *(key.partition(".")[0] for key in settings)} - set(used)
        Problems(validate(config, given + [Override(key) for key in base["plainly_set"]])).report()
        return config

    def to_check(self) -> Iterator[Values]:
        """Every point of a grid. For a search, each value or end of each key, with each choice of groups."""
        ends = {key: values.get("choices") or [values["low"], values["high"]] for key, values in self.space.items()}
        ends |= {
            key: [values[0], values[-1]]
            for key, values in ends.items()
            if key == "seed" or (len(values) > 50 and self.method != "grid")
        }
        if self.method == "grid":
            ends |= {"seed": self.seeds[:1]} if self.seeds else {}
            yield from (dict(zip(ends, point)) for point in itertools.product(*ends.values()))
            return
        for base in self.bases:
            first = {key: values[0] for key, values in ends.items()} | base["groups"]
            yield first
            yield from (first | {key: value} for key in ends if key not in base["groups"] for value in ends[key][1:])


def plan_sweep(arguments: Sequence[str], composer: Composer) -> tuple[Plan, Config]:
    """The plan, with the first stage of validation done for all of it; and one of its configs, for what they share."""
    given = parse_all(arguments, sweeping=True)
    fixed, swept = [o for o in given if not o.space], {o.key: o for o in given if o.space}
    first = composer.compose(fixed, arguments, checked=False)
    space = first["sweep"].get("space") if isinstance(first["sweep"], dict) else None
    for key, written in space.items() if isinstance(space, dict) else ():
        if not any(override.key == key.lstrip("+") for override in given):  # the command line has the last word
            override = _from_file(key, written, first.origin(f"sweep.space.{key}"))
            swept[override.key] = override
    space = _space(swept, composer)

    group_keys = [key for key in space if space[key].get("group")]
    if math.prod(len(space[key]["choices"]) for key in group_keys) > MAX_GROUP_CHOICES:
        raise Mistake(f"the swept groups have over {MAX_GROUP_CHOICES} combinations. Sweep fewer of them.")
    problems, bases = Problems(), []
    for names in itertools.product(*(space[key]["choices"] for key in group_keys)):
        with problems.collect():
            chosen = [
                Override(key, name, swept[key].prefix, origin=swept[key].origin) for key, name in zip(group_keys, names)
            ]
            base = composer.compose([*fixed, *chosen], checked=False)
            plain = [override.key for override in fixed if not override.prefix]
            bases.append(
                {
                    "groups": dict(zip(group_keys, names)),
                    "choices": base.choices,
                    "values": base.values,
                    "plainly_set": plain,
                    "chosen": sorted(base.chosen()),
                }
            )
    problems.report()

    def origin(key: str) -> str:
        return swept[key].origin if key in swept else first.origin(key)

    plan = Plan(
        space, bases, "random", 0, None, False, 0, None if "Basic" in first.launcher["_target_"] else first.launcher
    )
    config = plan.config(next(plan.to_check()), origin)
    config.code, config.stored_code, config.arguments = first.code, first.stored_code, ["-m", *arguments]
    settings = config["sweep"]
    plan.method, plan.workers, plan.prune, plan.seed = (settings[key] for key in ("method", "workers", "prune", "seed"))
    _refuse_unfit(plan, config, swept)
    plan.set_trials(settings["trials"])
    for point in plan.to_check():
        with problems.collect():
            plan.config(point, origin)
    problems.report()
    return plan, config


def _from_file(key: str, written: Any, origin: str) -> Override:
    if isinstance(written, list):
        return Override(key.lstrip("+"), prefix="+", space={"choices": written}, origin=origin)
    override = overrides.parse(f"{key}={written if isinstance(written, str) else json.dumps(written)}", True, origin)
    override.space, override.prefix = override.space or {"choices": [override.value]}, override.prefix or "+"
    return override


def _space(swept: dict[str, Override], composer: Composer) -> dict[str, Values]:
    if not swept:
        raise Mistake(
            "-m needs a key with several values, as in optim.lr=1e-2,1e-3, or an experiment with sweep.space."
        )
    problems, space = Problems(), {}
    for key, override in swept.items():
        values: Values = {**(override.space or {}), "prefix": override.prefix, "group": composer.is_group(override)}
        space[key] = values
        if "glob" in values:
            values["choices"] = values.pop("glob").filter(composer.options(key)) if values["group"] else []
        if "choices" in values:
            values["choices"] = list({json.dumps(choice): choice for choice in values["choices"]}.values())
        if key.partition(".")[0] in UNSWEEPABLE:
            problems.append(f"'{key}' cannot be swept ({override.origin}): all trials share it.")
        elif not values.get("choices") and ("low" not in values or values["group"] or key == "seed"):
            problems.append(f"'{key}' needs a list of values to sweep ({override.origin}).")
    problems.report()
    return space


def _refuse_unfit(plan: Plan, config: Config, swept: dict[str, Override]) -> None:
    problems = Problems()
    if config["device"]["count"] * config["device"]["nodes"] > 1:
        problems.append("a sweep gives each trial one device, so device.count and device.nodes must be 1.")
    if plan.method == "grid":
        for key in (key for key, values in plan.space.items() if "low" in values):
            problems.append(f"'{key}' is an interval ({swept[key].origin}), which a grid cannot list. Add sweep=tpe.")
        if not problems and plan.size > MAX_GRID:
            problems.append(
                f"the grid has {plan.size:,} points, and the limit is {MAX_GRID:,}. Use sweep=tpe or sweep=random."
            )
    elif config["sweep"]["trials"] is None and plan.size == math.inf:
        problems.append("a search needs sweep.trials.")
    problems.report()
