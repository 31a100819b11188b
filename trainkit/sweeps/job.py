"""A whole sweep: plan, check, run, rank, and name the winner."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from trainkit import console
from trainkit.config import overrides
from trainkit.config.compose import Composer, parse_all
from trainkit.config.interpolation import escaped
from trainkit.config.rules import RULES
from trainkit.config.space import Plan, plan_sweep
from trainkit.config.tree import Config, Values
from trainkit.errors import Interrupted, Mistake, Problems, RunFailed, counted
from trainkit.files import shown, write
from trainkit.jobs.advice import next_steps
from trainkit.jobs.options import Options
from trainkit.runs import trust
from trainkit.runs.folder import SweepFolder, refuse_occupied
from trainkit.runs.provenance import now, provenance
from trainkit.sweeps import cluster
from trainkit.sweeps.pool import Pool
from trainkit.sweeps.stored import Elders, read_plan, refuse_stray, refuse_untrusted, trial_config, write_plan
from trainkit.training.monitor import Monitor

RESUMABLE = ("sweep.trials", "sweep.workers", "hydra/launcher", "device", "data.path", "data.test_path")


def start_sweep(arguments: Sequence[str], composer: Composer, options: Options) -> tuple[SweepFolder, list[Values]]:
    plan, config = plan_sweep(arguments, composer)
    if config["out"]:
        refuse_occupied(Path(config["out"]))
    with pool_for(plan, config, plan.trials, options) as pool:
        code = check(plan, config, pool, options)

        def fill(folder: SweepFolder) -> None:
            for name, origin in code.items():
                write(folder.code / name, Path(origin).read_bytes())
            write_plan(folder, plan, provenance(config.arguments) | {"winner": None, "resumes": []}, vouch=True)

        with options.stop.on_signals(), SweepFolder.create(config["out"], "sweep", fill) as folder:
            return folder, conduct(folder, plan, pool, options, own=True)


def resume_sweep(folder: SweepFolder, arguments: Sequence[str], options: Options) -> list[Values]:
    with folder.locked():
        from trainkit.sweeps.journal import Journal

        plan, record = read_plan(folder), folder.record
        own, journal = trust.is_own(folder), Journal(folder, plan)
        trials = journal.trials()
        change(plan, arguments, begun=len(trials))
        if not options.trust:
            refuse_untrusted(folder, plan, own)
        for trial in trials:
            refuse_stray(folder, plan, trial.settings)
        # The user's own sweep may predate the record of the environment, and then starts one.
        configs = [trial_config(folder, plan, settings, own or options.trust, live=own) for settings in plan.to_check()]
        left = plan.trials - sum(trial.is_settled for trial in trials)
        with pool_for(plan, configs[0], left, options) as pool:
            # Data that has gone or changed would fail every trial that is left.
            configs[0].data_of = Elders(folder, plan).of(configs[0], trials)
            Problems(pool.each([check_task(plan, configs[0])])[0].get("mistake", [])).report()
            record.setdefault("resumes", []).append({"at": now(), "changes": list(arguments)})
            write_plan(folder, plan, record, vouch=own)
            journal.reopen_failed()
            with options.stop.on_signals():
                return conduct(folder, plan, pool, options, own)


def pool_for(plan: Plan, config: Config, left: int, options: Options) -> Pool:
    """With a launcher, one local worker is enough to check the configs and to test the winner."""
    if plan.launcher:
        cluster.kind_of(plan)
    return Pool(
        1 if plan.launcher else plan.workers, plan.trials if left else 1, config["device"]["type"], options.stop
    )


def check_task(plan: Plan, config: Config) -> Values:
    # A login node has no GPU, though the jobs will.
    values = config.values | ({"device": config["device"] | {"type": "cpu"}} if plan.launcher else {})
    places = [place and str(place) for place in (config.code, config.stored_code, config.data_of)]
    return {"do": "check", "values": values, "places": places, "chosen": sorted(config.chosen())}


def check(plan: Plan, first: Config, pool: Pool, options: Options) -> dict[str, str]:
    """The second stage of validation, for the whole plan. Settles the monitor, and returns the user's files."""
    configs = [plan.config(settings) for settings in plan.to_check()]
    for config in configs:
        config.code, config.stored_code = first.code, first.stored_code
    results = pool.each([check_task(plan, config) for config in configs], meanwhile=_import_optuna)
    Problems(problem for result in results for problem in result.get("mistake", ())).report()
    passed = [result for result in results if "monitor" in result]
    if not passed:
        raise RunFailed(f"no trial can start:\n{results[0]['crash']}")
    plan.monitor, plan.mode = one_monitor(configs, passed)
    if "folds" not in plan.space:
        one_fold_plan(plan, passed)
    if not options.quiet:
        console.say("\n".join(line for line in passed[0]["report"] if line.startswith(("data", " "))))
        pruning = ", pruned by successive halving" * plan.prune
        workers = "a cluster" if plan.launcher else counted(len(pool.children), "worker")
        console.say(
            f"sweep   {plan.method}: {counted(plan.trials, 'trial')} on {workers}{pruning}; ranked by {plan.monitor}"
        )
    return {name: origin for result in passed for name, origin in result["code"].items()}


def one_fold_plan(plan: Plan, checked: list[Values]) -> None:
    """Trials that chose for themselves would be ranked on different rows."""
    count = max(result["folds"] for result in checked) if all(result["may_fold"] for result in checked) else 1
    for base in (base for base in plan.bases if base["values"].get("folds") == "auto"):
        base["values"]["folds"] = count


def one_monitor(configs: list[Config], checked: list[Values]) -> Monitor:
    """What all trials are judged by, given what each would choose alone."""
    monitors = {Monitor(result["monitor"], result["mode"]) for result in checked}
    comparable, asked = {result["comparable"] for result in checked}, configs[0]["monitor"]
    if {name for name, _ in monitors} == {"val/accuracy", "val/loss"} and len(comparable) == 1:
        monitors = {Monitor("val/loss")}  # some have a rare class, or class weights
    if len(monitors) > 1:
        names = ", ".join(sorted(name or "none" for name, _ in monitors))
        raise Mistake(f"the trials would be judged by different metrics ({names}). Set monitor=.")
    if not (monitor := monitors.pop()).name:
        raise Mistake("the module logs no validation loss to rank the trials by. Set monitor= to a name that it logs.")
    losses = [(config["loss"], config["compute_loss"], config["data"].get("scale_target")) for config in configs]
    if all(loss == losses[0] for loss in losses) or (asked and (None in comparable or not asked.endswith("/loss"))):
        return monitor
    if None in comparable:
        raise Mistake(
            "the trials' losses differ, and so do not compare. Set monitor= to a score that means the same in all, "
            "such as another key of compute_loss's dict."
        )
    return Monitor(f"{monitor.split}/{checked[0]['comparable']}")


def _import_optuna() -> None:
    import trainkit.sweeps.journal  # noqa: F401


def change(plan: Plan, arguments: Sequence[str], begun: int) -> None:
    for override in parse_all(arguments):
        key, value = override.key, override.value
        if key not in RESUMABLE or (key == "hydra/launcher" and value != "basic"):
            raise Mistake(f"'{key}' cannot change in a stored sweep: only {', '.join(RESUMABLE)} (to basic) can.")
        if key in RULES and not RULES[key].allows(value):
            raise Mistake(f"'{key}' must be {RULES[key].text}, not {value!r}.")
        if key == "sweep.trials":
            if value is None or value < begun or value > plan.size:
                most = "" if plan.size == float("inf") else f", and there are {plan.size} different ones"
                raise Mistake(f"sweep.trials is the new total. {begun} trials have begun{most}.")
            plan.set_trials(value)
        elif key == "sweep.workers":
            plan.workers = value
        elif key == "hydra/launcher":
            plan.launcher = None
        else:
            override.key, override.value = (
                ("device.type", value) if key == "device" else (key, escaped(str(Path(value).expanduser().absolute())))
            )
            for base in plan.bases:
                overrides.apply(base["values"], override)


def conduct(folder: SweepFolder, plan: Plan, pool: Pool, options: Options, own: bool) -> list[Values]:
    from trainkit.sweeps import display, standings
    from trainkit.sweeps.journal import Journal

    journal, launch = Journal(folder, plan), f"{secrets.token_hex(4)}/"
    try:
        with display.Display(plan, journal, options.quiet) as shown_live:
            left = plan.trials - len(shown_live.told)
            if plan.launcher and left:
                cluster.run_on_cluster(folder, plan, launch, own, left, options.stop, shown_live.hear)
            else:
                pool.work(folder, launch, own, journal.fail_trial_of, shown_live.hear)
            shown_live.hear({"ended": None})
        rows = standings.leaderboard(plan, journal.trials())
        if rows and rows[0]["status"] == "finished":
            finish_winner(folder, plan, pool, rows, own)
            standings.write_best(folder, folder.winner)
        journal.mend_metrics()  # after `finish_winner`, which gives a winner its test scores again too
    except (Interrupted, KeyboardInterrupt):
        if not options.quiet:
            console.say(f"stopped. Continue with:\n  {console.command('resume', folder.path)}")
        raise
    finally:
        trials = journal.trials()
        rows = [
            row | {"status": row["status"].replace("running", "interrupted")}
            for row in standings.leaderboard(plan, trials)
        ]
        standings.write_leaderboard(folder, rows)

    if not options.quiet and rows:
        console.say()
        print(display.table(rows[: display.TOP]), flush=True)
        for trial in (trial for trial in trials if trial.diverged):
            console.say(f"trial {trial.number} diverged: {trial.error.partition('. ')[0]}")
        if rows[0]["status"] == "finished":
            announce(folder, plan, rows[0])
    problems = [f"trial {trial.number} failed: {trial.error}" for trial in trials if trial.error and not trial.diverged]
    if unfinished := plan.trials - sum(trial.status != "running" for trial in trials):
        problems.append(
            f"{counted(unfinished, 'trial')} did not end. Continue with: {console.command('resume', folder.path)}"
        )
    elif rows[0]["status"] != "finished":
        problems.append("no trial finished.")
    if problems:
        failure = RunFailed(*problems)
        if any(not trial.is_settled and trial.error for trial in trials):
            failure.add_note(f"To try the failed trials again: {console.command('resume', folder.path)}")
        failure.add_note(
            f"The sweep is in {shown(folder.path)}"
            + ", with tracebacks in errors.log" * (folder.path / "errors.log").exists()
        )
        raise failure
    return rows


def finish_winner(folder: SweepFolder, plan: Plan, pool: Pool, rows: list[Values], own: bool) -> None:
    def draw() -> None:
        from trainkit.sweeps import picture

        picture.draw(folder, plan, rows)

    number, settings = rows[0]["trial"], {key: rows[0][key] for key in plan.space}
    task = {"do": "finish", "sweep": str(folder.path), "number": number, "settings": settings, "own": own}
    if reason := pool.each([task], meanwhile=draw)[0].get("crash"):
        raise RunFailed(f"the winner, trial {number}, could not be tested: {reason}.")
    folder.write_record(folder.record | {"winner": number})


def announce(folder: SweepFolder, plan: Plan, winner: Values) -> None:
    settings = " ".join(f"{key}={console.cell(winner[key]) or 'null'}" for key in plan.space)
    print(f"\nwinner: trial {winner['trial']}, {settings}", console.metrics_table(folder.winner.metrics), sep="\n")
    print(f"sweep: {shown(folder.path)}", flush=True)
    next_steps(folder.path, folder.winner)
    console.say(f"  {console.command(f'experiment={shown(folder.path)}/best.yaml')}")
