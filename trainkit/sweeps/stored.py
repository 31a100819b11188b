"""A sweep's plan in its folder."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.config import gate, stored
from trainkit.config.interpolation import calls
from trainkit.config.space import Plan
from trainkit.config.tree import Config, Values, data_key
from trainkit.errors import Mistake, listing
from trainkit.files import lacking, shown
from trainkit.runs import migration, trust
from trainkit.runs.folder import RunFolder, SweepFolder

if TYPE_CHECKING:  # it imports Optuna
    from trainkit.sweeps.journal import Trial

PLAN = {
    "space": dict,
    "bases": list,
    "method": str,
    "trials": int,
    "seed": int,
    "monitor": str,
    "launcher": dict | None,
}
BASE = {"groups": dict, "choices": dict, "values": dict, "plainly_set": list}
INTERVAL = {"low": int | float, "high": int | float, "log": bool}
# A stored oc.env reads the plan's own record. Other resolvers, such as oc.create, can make up a target.
HARMLESS_CALLS = ("oc.env", "now")


def read_plan(folder: SweepFolder) -> Plan:
    found = folder.recorded("plan")
    try:
        if missing := lacking(found, PLAN) or _missing_inside(found):
            raise TypeError(f"its plan has no {listing(map(repr, dict.fromkeys(missing)))}")
        return Plan(**migration.plan(found))
    except TypeError as error:
        raise Mistake(f"{shown(folder.path / folder.RECORD)} is damaged: {error}.") from None


def _missing_inside(plan: Values) -> list[str]:
    missing = [key for base in plan["bases"] or [{}] for key in lacking(base, BASE)]
    for values in plan["space"].values() or [{}]:
        missing += lacking(values, {"group": bool} | (INTERVAL if "low" in values else {"choices": list}))
    return missing


def write_plan(folder: SweepFolder, plan: Plan, record: Values, vouch: bool) -> None:
    if vouch:
        trust.remember(trust.of_plan(asdict(plan)), folder.code, record.get("cwd"))
    folder.write_record(record | {"plan": asdict(plan)})


def refuse_untrusted(folder: SweepFolder, plan: Plan, own: bool) -> None:
    """Judges all that any trial could run, so that the workers need not. The plan's mark does not cover its trials."""
    if not own:
        parts = {"space": plan.space, "bases": plan.bases}
        foreign = gate.foreign_targets(parts) + [f"${{{name}}}" for name in calls(parts) if name not in HARMLESS_CALLS]
        if plan.launcher:  # whatever its target: its options are lines of a shell script
            foreign.append(f"the launcher {plan.launcher.get('_target_')}")
        if foreign:
            raise gate.Untrusted(folder, foreign)
    for run in map(RunFolder, sorted(folder.path.glob("trial_*"))):
        values: Values = {}
        with suppress(Mistake):  # a trial that cannot be read runs nothing, and fails alone
            values, _ = run.config, run.record
        gate.admit(values, run, trusted=False)


def refuse_stray(folder: SweepFolder, plan: Plan, settings: Any) -> None:
    """No mark covers the journal, so it may only choose among what the plan offers."""
    if not plan.holds(settings):
        raise Mistake(
            f"{shown(folder.path / 'journal.log')} is damaged: a trial's settings are not in the sweep's plan."
        )


def trial_config(folder: SweepFolder, plan: Plan, settings: Values, trusted: bool, live: bool = False) -> Config:
    refuse_stray(folder, plan, settings)
    config = plan.config(settings, admit=lambda values: gate.admit(values, folder, trusted), live=live)
    return stored.with_code_of(folder, config)


class Elders:
    """Finds the first trial that read the same data. Later ones read it as that did, so that their scores compare."""

    def __init__(self, folder: SweepFolder, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self.keys: dict[int, str] = {}

    def of(self, config: Config, trials: "list[Trial]") -> Path | None:
        for trial in (trial for trial in trials if RunFolder.at(self.folder.trial(trial.number).path)):
            run = self.folder.trial(trial.number)
            if trial.number not in self.keys:
                self.keys[trial.number] = data_key(trial_config(self.folder, self.plan, trial.settings, trusted=True))
            with suppress(Mistake):  # a damaged trial is no guide
                if self.keys[trial.number] == data_key(config) and run.recorded("data_fingerprint"):
                    return run.path
        return None
