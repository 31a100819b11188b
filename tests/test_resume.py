import json
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    NOISY,
    TINY,
    assert_identical,
    customers,
    metrics,
    saved_step,
    scalars,
    start,
    stop_at,
    train,
    wait_for,
    weights,
    write,
)

import trainkit


def resume(*arguments):
    return trainkit.resume(*arguments, quiet=True)


@pytest.mark.parametrize(
    "overrides",
    [
        "schedule=onecycle accumulate=2 batch_size=32 data.augment=true",
        "schedule=cosine precision=64 optim=sgd fast=false",
        "schedule=step optim=rmsprop precision=bf16 monitor=train/loss",
        "schedule=plateau schedule.patience=0 optim.lr=0.3 patience=2 epochs=30",
        "schedule=constant optim=lbfgs optim.max_iter=2",
        "precision=16 optim=adamw clip_norm=1 trainer.val_check_interval=7",
        "trainer.limit_train_batches=15 callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,"
        "monitor:val/loss,min_delta:9,patience:3}] epochs=9",
    ],
)
def test_a_run_stopped_anywhere_ends_with_the_same_bits(overrides):
    arguments = (*NOISY, "epochs=3", "log_every=4", *overrides.split())
    whole = train(*arguments)
    stop_at(0, train, *arguments, "out=run")
    for step in (7, 23, 45):  # within an epoch, between two, and before an epoch's last step
        stop_at(step, resume, "run")
        assert (metrics("run")["status"], metrics("run")["step"]) == ("interrupted", step)
    assert_identical(resume("run"), whole)
    for tag in ("train/loss", "val/loss", "train/lr"):
        assert scalars("run", tag) == scalars(whole, tag)


def test_a_longer_total_at_a_constant_rate_is_one_longer_run():
    # LeNet's first epoch is too short for the kernels, and its third is not.
    short = train("schedule=constant", "epochs=1")
    assert_identical(resume(short.path, "epochs=3"), train("schedule=constant", "epochs=3"))
    assert json.loads((short.path / "run.json").read_text())["resumes"][0]["changes"] == {"epochs": [1, 3]}
    assert short.config["epochs"] == 3


def test_a_new_total_lays_the_schedule_out_again_and_restarts_patience():
    common = (*TINY, "batch_size=full", "schedule=cosine")
    extended = resume(train(*common, "epochs=2").path, "epochs=6")
    assert scalars(extended, "train/lr")[2:] == scalars(train(*common, "epochs=6"), "train/lr")[2:]
    stalled = train(*common, "epochs=20", "optim.lr=1e-20", "patience=2")
    assert (stalled.metrics["epoch"], resume(stalled.path, "epochs=30").metrics["epoch"]) == (3, 5)


def test_a_copy_resumes_and_leaves_the_original_alone():
    stop_at(30, train, *TINY, "out=run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    shutil.copytree("run", "elsewhere/copy")
    assert_identical(resume("elsewhere/copy"), train(*TINY))
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_settings_are_applied_and_recorded_or_refused(cli):
    stop_at(30, train, *TINY, "out=run")
    for override in ("optim.lr=0.1", "model=mlp", "seed=1", "batch_size=8", "out=other", "data.split_seed=1"):
        status, _, err = cli("resume", "run", override)
        assert status == 2 and "cannot change" in err
    assert "Did you mean 'epochs'?" in cli("resume", "run", "epoch=5")[2]
    assert "already at epoch 2" in cli("resume", "run", "epochs=1")[2]
    assert resume("run", "patience=4", "seed=0", "model=slnn").config["patience"] == 4
    before = metrics("run")
    assert "has finished" in cli("resume", "run")[2]
    assert metrics("run") == before


def test_moved_data_is_accepted_and_changed_data_is_not(monkeypatch):
    customers().to_csv("a.csv", index=False)
    arguments = ("data=table", "data.path=a.csv", "data.target=churn", "epochs=3")
    whole = train(*arguments)
    stop_at(9, train, *arguments, "out=run")
    Path("moved").mkdir()
    Path("a.csv").rename("moved/b.csv")
    monkeypatch.chdir("moved")
    with pytest.raises(trainkit.Mistake, match=r"a\.csv does not exist"):
        resume("../run")
    changed = customers()
    changed.loc[7, "rate"] += 1
    changed.to_csv("c.csv", index=False)
    with pytest.raises(trainkit.Mistake, match="the data has changed"):
        resume("../run", "data.path=c.csv")
    assert_identical(resume("../run", "data.path=b.csv"), whole)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_run_opens_on_a_cpu():
    stop_at(30, train, *TINY, "out=run")
    config, record = Path("run/config.yaml"), json.loads(Path("run/run.json").read_text())
    config.write_text(config.read_text().replace("type: cpu", "type: gpu"))
    speed = {"threads": 1, "optimizer": {"fused": True, "capturable": True}, "cuda_graph": True}
    Path("run/run.json").write_text(json.dumps(record | {"device": "some GPU", "speed": speed}))
    assert trainkit.load("run").evaluate()["test/accuracy"] > 0.5
    assert_identical(resume("run"), train(*TINY))


def test_init_starts_from_the_best_weights_and_reports_what_did_not_fit(cli):
    source = train(*TINY)
    frozen = train(*TINY, f"init={source.path}", "optim.lr=1e-30", "epochs=1")
    torch.testing.assert_close(weights(frozen), weights(source, "best"))
    write("pair.py", "import torch\ndef data(): return [(torch.rand(1, 8, 8), n % 2) for n in range(20)]")
    _, out, _ = cli("check", "model=slnn", "data=custom", "data._target_=pair.data", f"init={source.path}")
    assert "2 of 4 tensors" in out and "did not fit, so start afresh: dense2" in out
    assert "no layer that fits" in cli("model=lenet", f"init={source.path}")[2]
    whole = train(*TINY, f"init={source.path}")
    stop_at(0, train, *TINY, f"init={source.path}", "out=run")
    shutil.rmtree(source.path)
    assert_identical(resume("run"), whole)


def test_real_signals_and_kills_lose_nothing(cli):
    arguments = (*NOISY, "device=cpu", "epochs=15", "batch_size=8", "data.augment=true", "save_every=0.02")
    delays = random.Random(0)
    plan = [
        (signal.SIGKILL, -9),
        (signal.SIGINT, 130),
        (signal.SIGKILL, -9),
        (signal.SIGTERM, 143),
        (signal.SIGHUP, 129),
    ]
    for turn, (number, status) in enumerate(plan):
        before = saved_step("run")
        process = start("resume", "run") if turn else start(*arguments, "out=run")
        wait_for(
            lambda before=before: saved_step("run") > before, process
        )  # the first kill comes as the folder appears
        if turn == 1:
            assert "running" in cli("runs", "run")[1]
            process.send_signal(signal.SIGSTOP)
            assert "in use by another process" in cli("resume", "run")[2]
            process.send_signal(signal.SIGCONT)
        time.sleep(delays.uniform(0, 0.1) * bool(turn))
        process.send_signal(number)
        _, err = process.communicate()
        assert process.returncode == status
        assert "Traceback" not in err and ("resume run" in err) == (status > 0)
        assert "interrupted" in cli("runs", "run")[1]
    whole = train(*arguments, "save_every=60")
    assert_identical(resume("run"), whole)
    assert scalars("run", "train/loss") == scalars(whole, "train/loss")
    assert not list(Path("run").rglob("*.partial"))


def test_a_second_ctrl_c_quits_at_once():
    write(
        "slow.py",
        """
        import pathlib, time, pytorch_lightning as pl

        class Hang(pl.Callback):
            def on_train_batch_end(self, *arguments):
                pathlib.Path("hanging").touch()
                time.sleep(600)
        """,
    )
    process = start(*TINY, "callbacks=[{_target_:slow.Hang}]", "out=run")
    wait_for(Path("hanging").exists, process)
    for _ in range(2):
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert (process.returncode, metrics("run")["status"]) == (130, "interrupted")


CALLBACKS = """
    import pytorch_lightning as pl
    from torch.nn.utils import prune

    class Thaw(pl.Callback):
        def setup(self, trainer, module, stage):
            module.model[1:3].requires_grad_(False).eval()
        def on_train_batch_start(self, trainer, module, *rest):
            if trainer.global_step == 10:
                module.model.requires_grad_(True).train()

    class Prune(pl.Callback):
        def on_train_start(self, trainer, module):
            prune.l1_unstructured(module.model[1], "weight", 0.5)
"""


def test_what_a_callback_has_unfrozen_stays_so():
    write("mine.py", CALLBACKS)
    job = *NOISY, "epochs=2", "callbacks=[{_target_:mine.Thaw}]"
    stop_at(30, train, *job, "out=run")
    assert_identical(resume("run"), train(*job))


def test_a_run_that_a_callback_pruned_opens_and_says_why_it_cannot_go_on():
    write("mine.py", CALLBACKS)
    run = train(*NOISY, "epochs=1", "callbacks=[{_target_:mine.Prune}]")
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"] and (run.model[1].weight == 0).float().mean() == 0.5
    with pytest.raises(trainkit.Mistake, match=r"its model gained 1\.weight_mask"):
        resume(run.path, "epochs=2")
    assert metrics(run)["status"] == "finished"


def test_init_refuses_columns_in_another_order_and_names_other_classes():
    frame, job = customers()[["age", "rate", "churn"]], ("data=table", "data.path=t.csv", "data.target=churn")
    frame.to_csv("t.csv", index=False)
    init = f"init={train(*job, 'epochs=1').path}"
    frame.replace({"Yes": "Gone"}).to_csv("t.csv", index=False)
    assert "it had other classes" in trainkit.check(*job, init)
    frame.iloc[:, ::-1].to_csv("t.csv", index=False)
    with pytest.raises(trainkit.Mistake, match="Put them in its order: age, rate"):
        trainkit.check(*job, init)
