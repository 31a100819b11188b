"""Sends a sweep's workers to SLURM through submitit, with the options of Hydra's launcher plugin."""

import logging
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainkit import console
from trainkit.config.space import Plan
from trainkit.errors import Interrupted, Mistake, RunFailed, import_extra
from trainkit.files import shown
from trainkit.processes import Message, Stop
from trainkit.runs.folder import SweepFolder
from trainkit.sweeps.pool import Pool
from trainkit.sweeps.stored import read_plan

# The options that mean the same on every cluster. submitit wants the others prefixed with the cluster's kind.
COMMON = (
    "timeout_min",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "mem_gb",
    "nodes",
    "name",
    "stderr_to_stdout",
)
PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
KINDS = {f"{PLUGIN}.SlurmLauncher": "slurm", f"{PLUGIN}.LocalLauncher": "local"}
TPE_JOBS = 4  # by default. With every trial started at once, a search would have nothing to learn from.


@dataclass
class Job:
    """One job of the array: a worker that takes trials until none is left. Requeued, it continues the one it had."""

    sweep: str
    launch: str
    own: bool

    def __call__(self) -> None:
        from trainkit.sweeps.journal import Journal

        folder = SweepFolder.open(self.sweep)
        plan = read_plan(folder)
        # SLURM pre-empts by signalling every process. submitit then requeues the job, so this one must not end first.
        with Pool(1, 1, "cpu", Stop()) as self.pool:
            try:
                self.pool.work(folder, self.launch, self.own, Journal(folder, plan).fail_trial_of)
            except Interrupted:
                time.sleep(600)

    def checkpoint(self) -> Any:
        """submitit calls this on a pre-emption or a time-out."""
        if hasattr(self, "pool"):
            self.pool.halt(signal.SIGTERM)
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(Job(self.sweep, self.launch, self.own))


def kind_of(plan: Plan) -> str:
    target = (plan.launcher or {}).get("_target_", "")
    if target not in KINDS:
        raise Mistake(
            f"{target} is not needed: a sweep runs in parallel by itself. Use sweep.workers, or a submitit launcher."
        )
    import_extra("submitit", "slurm")
    return KINDS[target]


def run_on_cluster(
    folder: SweepFolder, plan: Plan, launch: str, own: bool, left: int, stop: Stop, hear: Callable[[Message], None]
) -> None:
    submitit, kind = import_extra("submitit", "slurm"), kind_of(plan)
    options = {key: value for key, value in (plan.launcher or {}).items() if key not in ("_target_", "submitit_folder")}
    options |= {"name": "trainkit"} if "${" in options["name"] else {}
    if options["nodes"] * options["tasks_per_node"] > 1:
        raise Mistake(
            "each job runs one worker, so hydra.launcher.nodes and tasks_per_node must be 1. Use sweep.workers."
        )
    timeouts = {f"{kind}_max_num_timeout": options.pop("max_num_timeout")} if "max_num_timeout" in options else {}
    default = TPE_JOBS if plan.method == "tpe" or kind == "local" else options.get("array_parallelism", math.inf)
    try:
        # Named for this launch, so that no job can unpickle a file that was there before.
        executor = submitit.AutoExecutor(folder.path / ".submitit" / f"%j_{launch.rstrip('/')}", kind, **timeouts)
        executor.update_parameters(
            **{key if key in COMMON else f"{kind}_{key}": value for key, value in options.items()}
        )
        jobs = executor.submit_array(
            [Job(str(folder.path), f"{launch}{n}", own) for n in range(min(plan.workers or default, left))]
        )
    except (RuntimeError, OSError) as error:
        raise RunFailed(f"cannot submit to {kind}: {str(error).strip()}") from None
    console.say(f"submitted {len(jobs)} jobs; their logs are in {shown(folder.path / '.submitit')}")
    log = logging.getLogger("submitit")  # on a cluster with no accounting, it warns at every look at a job
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        while not all(job.done() for job in jobs):
            if stop.signal:
                raise Interrupted(stop.signal)
            hear({"ended": None})
            time.sleep(0.5)
    finally:
        for job in (job for job in jobs if not job.done()):
            job.cancel(check=False)
        log.setLevel(level)
