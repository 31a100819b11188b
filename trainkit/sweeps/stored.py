"""A sweep's plan in its folder."""

from dataclasses import asdict
from pathlib import Path

from trainkit.config import stored
from trainkit.config.space import Plan
from trainkit.config.tree import Config, Values
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.runs import trust
from trainkit.runs.folder import SweepFolder


def read_plan(folder: SweepFolder) -> Plan:
    try:
        return Plan(**folder.record["plan"])
    except (KeyError, TypeError) as error:
        raise Mistake(f"{shown(folder.path / folder.RECORD)} is damaged: {error}.") from None


def write_plan(folder: SweepFolder, plan: Plan, record: Values, vouch: bool) -> None:
    if vouch:
        trust.remember(_what_runs(plan), folder.code, record.get("cwd"))
    folder.write_record(record | {"plan": asdict(plan)})


def is_own(folder: SweepFolder, plan: Plan) -> bool:
    return trust.is_known(_what_runs(plan), folder.code, folder.record.get("cwd"))


def _what_runs(plan: Plan) -> Values:
    return {"space": plan.space, "bases": plan.bases, "launcher": plan.launcher}


def trial_config(folder: SweepFolder, plan: Plan, settings: Values, trusted: bool) -> Config:
    """Trust is judged on the resolved config, since an interpolation can make up a target."""
    config = plan.config(settings)
    if not trusted and (foreign := stored.foreign_targets([config.values, plan.launcher])):
        raise stored.untrusted(folder, foreign)
    config.code = stored.code_root(folder, Path(folder.record.get("cwd", "/")))
    return config
