import json
import os
import signal
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import (
    TINY,
    assert_all_end,
    assert_identical,
    customers,
    metrics,
    saved_step,
    start,
    train,
    wait_for,
    write,
)

import trainkit
from trainkit.config.compose import Composer
from trainkit.config.space import plan_sweep
from trainkit.runs.folder import SweepFolder
from trainkit.sweeps.job import one_monitor
from trainkit.sweeps.journal import Journal
from trainkit.sweeps.standings import leaderboard
from trainkit.training.monitor import direction


def sweep(*overrides):
    return trainkit.sweep("device=cpu", *overrides, quiet=True)


def journal_for(*overrides, name="sweep"):
    plan = plan_sweep(overrides, Composer())[0]
    plan.monitor = "val/loss"
    Path(name).mkdir(exist_ok=True)
    return Journal(SweepFolder(Path(name).absolute()), plan)


def play(journal, loss, most=1000):
    """Runs a sweep's trials with a formula in place of training."""
    for _ in range(most):
        if not (trial := journal.claim("launch/0")):
            break
        journal.end(trial.number, "finished", {"val/loss": loss(trial.settings)})
    return [trial.settings for trial in journal.trials()]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optim.lrr=1,2", "Did you mean 'optim.lr'?"),
        ("optim.lr=0.1,-1", "not -1"),
        ("model=lenet,slnm", "Did you mean 'slnn'?"),
        ("optim=sgd,adam optim.momentum=0.5,0.9", "unknown key 'optim.momentum'"),
        ("optim.lr=interval(0.1,1)", "Add sweep=tpe"),
        ("sweep=tpe optim.lr=tag(log,interval(0,1))", "above 0"),
        ("sweep=tpe batch_size=interval(8,64)", "whole number"),
        ("seed=range(200) epochs=range(1,200)", "the limit is 10,000"),
        ("seed=0,1 device.count=2", "device.count and device.nodes must be 1"),
        ("out=a,b", "cannot be swept"),
        ("seed=0", "needs a key with several values"),
        ("seed=0,1 hydra/launcher=submitit_slurm hydra.launcher.partiton=x", "Did you mean 'partition'?"),
        ("model.out_features=10,3", "Set model.out_features=10"),  # found by the workers, in the second stage
    ],
)
def test_every_point_is_validated_before_the_first_trial(cli, overrides, words):
    status, _, err = cli(*overrides.split(), "-m")
    assert status == 2 and words in err and not Path("outputs").exists()


def test_a_grid_has_every_point_once_and_a_small_search_repeats_none():
    points = play(journal_for("model=lenet,mlp", "batch_size=range(8,32,8)", "seed=4,5"), lambda settings: 0)
    assert [tuple(p.values()) for p in points] == [
        (m, b, s) for m in ("lenet", "mlp") for b in (8, 16, 24) for s in (4, 5)
    ]
    points = play(
        journal_for("sweep=tpe", "optim=glob([adam*,sgd])", "epochs=1,2,3,4", name="other"), lambda s: s["epochs"]
    )
    assert len(points) == len({str(point) for point in points}) == 12


def test_tpe_homes_in_and_a_resumed_search_draws_what_an_unbroken_one_does():
    def loss(settings):
        return abs(settings["optim.lr"] - 0.7)

    space = ("sweep.trials=40", "optim.lr=interval(0.001,1)")
    whole = play(journal_for("sweep=tpe", *space), loss)
    play(journal_for("sweep=tpe", *space, name="broken"), loss, most=15)
    journal_for("sweep=tpe", *space, name="broken").claim("dead/0")
    with Path("broken/journal.log").open("a") as file:
        file.write('{"op_code": 4, "cut sho')
    assert play(journal_for("sweep=tpe", *space, name="broken"), loss) == whole
    random = play(journal_for("sweep=random", *space, name="random"), loss)
    assert sum(map(loss, whole[20:])) < 0.7 * sum(map(loss, random[20:]))


def test_seeds_are_repeats_and_settings_rank_by_their_mean():
    journal = journal_for("sweep=random", "epochs=1,2", "seed=0,1,2")
    play(journal, lambda s: {1: [0.0, 0.9, 0.9], 2: [0.5, 0.4, 0.6]}[s["epochs"]][s["seed"]])
    rows = leaderboard(journal.plan, journal.trials())
    assert [(row["epochs"], row["seed"]) for row in rows[:4]] == [(2, 1), (2, 0), (2, 2), (1, 0)]
    assert (rows[0]["mean"], rows[0]["std"], rows[3]["mean"]) == pytest.approx((0.5, 0.1, 0.6))


@pytest.mark.parametrize(
    ("overrides", "chosen", "monitor"),
    [
        ("seed=0,1", ["val/accuracy"], "val/accuracy"),
        ("data.size=8,16", ["val/accuracy", "val/loss"], "val/loss"),
        ("loss=cross_entropy,bce", ["val/accuracy"], "val/log_loss"),
        ("loss.label_smoothing=0,0.1 monitor=val/loss", ["val/loss"], "val/log_loss"),
        ("loss=cross_entropy,bce monitor=val/f1", ["val/f1"], "val/f1"),
    ],
)
def test_a_sweep_settles_one_monitor_that_compares(overrides, chosen, monitor):
    plan = plan_sweep(overrides.split(), Composer())[0]
    checked = [{"monitor": each, "mode": direction(each), "comparable": "log_loss"} for each in chosen]
    assert one_monitor([plan.config(settings) for settings in plan.to_check()], checked) == (
        monitor,
        direction(monitor),
    )


@pytest.mark.spawns
def test_a_grid_gives_an_answer(cli):
    customers().to_csv("t.csv", index=False)
    fixed = ("data=table", "data.path=t.csv", "data.target=spend", "epochs=3", "device=cpu", "threads=1", "folds=2")
    status, out, err = cli("loss=mse,l1", "-m", "optim.lr=1e-2,1e-5", *fixed, "out=sweep")
    assert status == 0 and "winner: trial" in out, err
    board = pd.read_csv("sweep/leaderboard.csv")
    assert list(board)[:5] == ["trial", "status", "loss", "optim.lr", "val/rmse"]  # two losses do not compare
    assert board["val/rmse"].is_monotonic_increasing and board["optim.lr"].tolist()[:2] == [0.01, 0.01]
    trials = [metrics(f"sweep/trial_{number:03d}") for number in board.trial]
    assert [trial["val/rmse"] for trial in trials] == pytest.approx(board["val/rmse"].tolist())
    assert ["test/rmse" in trial for trial in trials] == [True, False, False, False]
    assert Path("sweep/sweep.png").stat().st_size > 5000
    # Each trial is the run that the same settings give alone, whichever worker had it and whatever came before.
    assert_identical(train("experiment=sweep/best.yaml"), trainkit.load("sweep"))
    alone = train(*fixed, "loss=l1", "optim.lr=1e-5", "monitor=val/rmse")
    assert alone.metrics["val/loss"] == metrics("sweep/trial_003")["val/loss"]
    assert json.loads(cli("evaluate", "sweep", "--json")[1])["test/rmse"] == trials[0]["test/rmse"]
    assert len(cli("predict", "sweep", "t.csv")[1].splitlines()) == 301


def test_a_search_from_an_experiment_prunes_and_extends():
    result = sweep(
        "experiment=lenet_search", "data.size=8", "epochs=4", "sweep.trials=10", "batch_size=64", "sweep.workers=1"
    )
    assert list(result.leaderboard[0])[2:4] == ["optim.lr", "optim.weight_decay"]
    epochs = {
        status: {row["epochs_run"] for row in result.leaderboard if row["status"] == status}
        for status in ("finished", "pruned")
    }
    assert epochs == {"finished": {4}, "pruned": {1, 2}}
    assert result.best.metrics["val/accuracy"] == max(row["val/accuracy"] for row in result.leaderboard)
    assert metrics(result.path / f"trial_{result.leaderboard[-1]['trial']:03d}")["status"] == "pruned"
    longer = trainkit.resume(result.path, "sweep.trials=12", quiet=True)
    assert len(longer.leaderboard) == 12 and all(row in longer.leaderboard for row in result.leaderboard)


def test_failure_is_local(cli, monkeypatch):
    write(
        "net.py",
        """
        import os, torch

        class Net(torch.nn.Linear):
            def __init__(self, in_features, out_features, fate):
                super().__init__(in_features, out_features)
                self.fate, self.calls = fate, 0
            def forward(self, x):
                self.calls += 1
                if self.fate == "raises":
                    raise KeyError("mine")
                if self.fate == "dies" and self.calls > 9 and not os.path.exists("mended"):
                    os.kill(os.getpid(), 9)
                broken = self.fate == "diverges" and self.calls > 9
                return super().forward(x.flatten(1)) * (float("nan") if broken else 1)
        """,
    )
    own = ("-m", "model=custom", "model._target_=net.Net", "data.size=8", "epochs=1", "sweep.workers=1")
    status, _, err = cli(*own, "model.fate=dies,raises,diverges,fine", "out=a")
    assert status == 1
    for words in (
        "trial 0 failed: its worker was killed by SIGKILL",
        "trial 1 failed: KeyError: 'mine'",
        "trial 2 diverged",
    ):
        assert words in err
    assert pd.read_csv("a/leaderboard.csv").status.tolist() == ["finished", "failed", "failed", "failed"]
    assert 'raise KeyError("mine")' in Path("a/errors.log").read_text()
    assert metrics("a/trial_000")["status"] == "failed" and "test/loss" in metrics("a/trial_003")
    assert cli(*own, "model.fate=diverges,fine")[0] == 0
    # A resume tries again all that did not diverge, with the code as it was.
    Path("net.py").rename("mended")
    Path("a/trial_003/metrics.json").write_text("{")
    status, _, err = cli("resume", "a")
    assert status == 1 and "trial 1 failed" in err and "trial 0 failed" not in err
    assert pd.read_csv("a/leaderboard.csv").status.tolist() == ["finished", "finished", "failed", "failed"]
    assert metrics("a/trial_000")["val/loss"] == metrics("a/trial_003")["val/loss"]
    assert json.loads(Path("a/trial_002/run.json").read_text())["resumes"] == []
    monkeypatch.setenv("TRAINKIT_STATE", "another-user")
    assert "--trust" in cli("resume", "a")[2] and "--trust" in cli("evaluate", "a")[2]


LONG = (*TINY, "device=cpu", "epochs=25", "batch_size=16", "save_every=0.05", "threads=1")


def test_a_sweep_survives_ctrl_c_and_a_kill_and_leaves_no_worker():
    write("experiments/mine.yaml", "sweep:\n  space:\n    seed: [0, 1, 2, 3]")
    for turn, (number, status) in enumerate([(signal.SIGINT, 130), (signal.SIGKILL, -9)]):
        process = (
            start("resume", "sweep") if turn else start("-m", "experiment=mine", *LONG, "sweep.workers=2", "out=sweep")
        )
        wait_for(lambda turn=turn: saved_step(f"sweep/trial_00{2 * turn}") > 0, process)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)
        err = process.communicate()[1]
        assert process.returncode == status and "Traceback" not in err and len(workers) == 2
        assert_all_end(workers)
        Path("experiments/mine.yaml").unlink(missing_ok=True)
    result = trainkit.resume("sweep", quiet=True)
    assert sorted((row["seed"], row["status"]) for row in result.leaderboard) == [
        (seed, "finished") for seed in range(4)
    ]
    for number in (0, 2):
        assert json.loads(Path(f"sweep/trial_00{number}/run.json").read_text())["resumes"][0]["step"] > 0
        alone = metrics(train(*LONG, f"seed={number}"))
        assert metrics(f"sweep/trial_00{number}").items() <= alone.items()


def test_submitit_runs_the_trials_and_a_preempted_job_continues():
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5", "sweep.workers=1")
    process = start("-m", "seed=0,1", *LONG, *launcher, "out=sweep")
    wait_for(lambda: saved_step("sweep/trial_000") > 0, process)
    (job,) = [p for p in psutil.Process(process.pid).children(recursive=True) if "submitit.core._submit" in p.cmdline()]
    job.send_signal(signal.SIGUSR2)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "winner" in out, err
    assert json.loads(Path("sweep/trial_000/run.json").read_text())["resumes"][0]["step"] > 0
    assert metrics("sweep/trial_000").items() <= metrics(train(*LONG)).items()


def test_a_sweep_is_extended_on_data_that_has_moved_but_not_on_other_data():
    customers().to_csv("t.csv", index=False)
    customers(seed=1).to_csv("other.csv", index=False)
    job = "data=table", "data.path=t.csv", "data.target=churn", "epochs=1", "sweep.workers=1"
    first = sweep(*job, "sweep=random", "sweep.trials=1", "optim.lr=interval(0.001,0.01)")
    Path("t.csv").rename("moved.csv")
    with pytest.raises(trainkit.Mistake, match="the data has changed"):
        trainkit.resume(first.path, "sweep.trials=2", "data.path=other.csv")
    longer = trainkit.resume(first.path, "sweep.trials=2", "data.path=moved.csv", "device=cpu", quiet=True)
    assert [row["status"] for row in longer.leaderboard] == ["finished"] * 2
    assert longer.best.evaluate()["test/loss"] == longer.best.metrics["test/loss"]
