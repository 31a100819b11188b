"""Whole runs on the compiled engine. test_native_steps.py has its arithmetic."""

import re

import numpy as np
import pytest
import torch
from chains import needs_kernels
from helpers import TINY, assert_identical, assert_resumes, customers, metrics, scalars, train, weights, write

import trainkit
from trainkit.engines.fast import choices, dynamo
from trainkit.engines.fast.compiled import pace
from trainkit.engines.fast.compiled.stepper import Stepper
from trainkit.engines.fast.native import layers
from trainkit.models import LeNet

pytestmark = needs_kernels
OWN = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    SCALE = [1]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head, self.unused = nn.Conv2d(1, 4, 3), nn.Linear(36, 10), nn.Linear(2, 2)

        def forward(self, x):
            scores = self.head(F.max_pool2d(F.relu(self.conv(x)), 2).view(x.size(0), -1))
            return F.log_softmax(scores if SCALE[0] == 1 else scores * SCALE[0], dim=1)

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.same, self.head = nn.Linear(64, 64), nn.Linear(64, 10)

        def forward(self, x):
            return self.head(self.same(self.same(x.flatten(1)).tanh()))

    class Leaky(Twice):
        def forward(self, x):
            return self.head(F.leaky_relu(self.same(x.flatten(1))))

    class Meddling(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            SCALE[0] = 2 if 5 <= self.last_epoch < 9 else 1
            gradient = self.optimizer.param_groups[0]["params"][0].grad
            size = 1 if gradient is None else gradient.norm().item()
            return [rate * (size + torch.rand(()).item()) for rate in self.base_lrs]
"""
OWN_JOB = ("model=custom", "model._target_=own.Net", "data.size=8", "epochs=1", "optim=sgd", "loss=nll")


@pytest.fixture
def calls(monkeypatch):
    """The first step of each native call, and how many it takes."""
    seen, original = [], Stepper.run

    def run(stepper, position, number, settings, threads, *every):
        seen.extend([(number, len(settings))] * len(every))  # a proof's own step gives none
        original(stepper, position, number, settings, threads, *every)

    monkeypatch.setattr(Stepper, "run", run)
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    write("own.py", OWN)
    return seen


def log(run):
    return (run.path / "train.log").read_text()


def assert_as_eager(*job, tolerance=1e-4):
    fast, plain = train(*job, "log_every=4"), train(*job, "log_every=4", "fast=false")
    for name in ("last", "best"):
        torch.testing.assert_close(weights(fast, name), weights(plain, name), rtol=10 * tolerance, atol=tolerance)
    assert metrics(fast) | {"status": 0} == pytest.approx(metrics(plain) | {"status": 0}, rel=tolerance)
    for tag in ("train/loss", "train/lr", "train/grad_norm"):
        np.testing.assert_allclose(scalars(fast, tag), scalars(plain, tag), rtol=10 * tolerance)
    return fast


def test_the_main_job_is_compiled_with_no_dynamo_and_is_the_plain_lenet(calls, monkeypatch):
    monkeypatch.setattr(dynamo, "trace", None)
    run = assert_as_eager("epochs=1", "optim=sgd")
    assert sum(count for _, count in calls) == 23 > len(calls) and type(run.model) is LeNet
    assert "training uses the compiled engine from step 0" in log(run) and "validation uses the kernels" in log(run)


@pytest.mark.parametrize(
    "more",
    [
        "schedule=cosine schedule.warmup=0.2 optim=adamw optim.groups=[{match:'*.bias',lr:0.01,weight_decay:0}]",
        "schedule=plateau schedule.patience=0 +schedule.threshold=0.9 ema=0.9 freeze=dense1",
        "schedule=step accumulate=3 clip_norm=0.1 data.augment=true data.val_size=0",
        "schedule=custom schedule._target_=torch.optim.lr_scheduler.OneCycleLR schedule.max_lr=0.01",
        "trainer.max_steps=14 trainer.val_check_interval=4",
    ],
)
def test_a_run_logs_scores_and_keeps_what_an_eager_one_does(calls, more):
    run = assert_as_eager(*TINY, "epochs=3", "batch_size=250", "precision=64", *more.split(), tolerance=1e-7)
    assert sum(count for _, count in calls) == run.metrics["step"]


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_schedule_may_take_the_momentum_to_zero(calls, momentum):
    job = *TINY, "epochs=1", "precision=64", "optim=sgd", f"optim.momentum={momentum}", "schedule=custom"
    job += ("schedule._target_=torch.optim.lr_scheduler.CyclicLR", "++schedule.interval=step", "schedule.base_lr=0.01")
    job += ("schedule.max_lr=0.1", "schedule.base_momentum=0.0", "schedule.step_size_up=4")
    assert_as_eager(*job, tolerance=1e-7)
    assert sum(count for _, count in calls) == (20 if momentum else 3)
    assert_resumes(4, *job)


def test_a_table_with_gaps_trains_as_it_does_eagerly(calls):
    customers().assign(age=lambda t: t.age.where(t.index % 7 > 0)).to_csv("t.csv", index=False)
    assert_as_eager("data=table", "data.path=t.csv", "data.target=spend", "epochs=3", "optim=sgd", "model.dropout=0")
    assert calls


def test_rows_that_stay_on_disk_give_the_same_weights(calls, monkeypatch):
    random = np.random.default_rng(0)
    np.save("x.npy", random.normal(size=(300, 5)).astype(np.float32)), np.save("y.npy", random.integers(3, size=300))
    job = "data=arrays", "data.path=.", "epochs=2", "optim=sgd"
    held = train(*job)
    monkeypatch.setattr("trainkit.data.arrays.IN_MEMORY_BYTES", 0)
    calls.clear()
    torch.testing.assert_close(weights(train(*job)), weights(held))
    assert calls


def test_neither_a_resume_nor_the_calls_length_nor_the_threads_change_a_bit(calls, monkeypatch):
    job = "model=mlp", "model.dropout=0.3", "data.size=8", "epochs=3", "ema=0.9", "data.augment=true", "clip_norm=1"
    whole = assert_resumes(30, *job, "threads=1", "log_every=7")
    monkeypatch.setattr(pace, "CALL", 1e-9)
    monkeypatch.setattr("trainkit.engines.fast.compiled.stepper.WORK_FOR_A_THREAD", 1)
    calls.clear()
    in_single_steps = train(*job, "threads=3", "log_every=7")
    assert {count for _, count in calls} == {1}
    assert_identical(in_single_steps, whole)
    assert scalars(in_single_steps, "train/grad_norm") == scalars(whole, "train/grad_norm")
    assert metrics(train(*job, "seed=1")) != metrics(whole)


def test_a_loss_that_is_no_longer_finite_names_its_step():
    messages = []
    for fast in ("true", "false"):
        with pytest.raises(trainkit.RunFailed, match="the loss became") as caught:
            train(*TINY, "optim=sgd", "optim.lr=30", "loss=mse", "schedule=constant", "log_every=100", f"fast={fast}")
        messages.append(int(re.search(r"at step (\d+)", str(caught.value))[1]))
    assert abs(messages[0] - messages[1]) <= 1 and 3 < messages[0] < 23  # a sum overflows before its mean does


def test_a_users_class_is_compiled_but_for_a_last_batch_that_its_proof_does_not_cover(calls):
    assert_as_eager(*OWN_JOB, "batch_size=359", "epochs=2", "threads=2")  # four batches, and one row
    assert [step for first, count in calls for step in range(first, first + count)] == [0, 1, 2, 3, 5, 6, 7, 8]


def test_a_users_schedule_is_followed_step_by_step_with_all_that_it_changes(calls):
    job = *OWN_JOB, "schedule=custom", "schedule._target_=own.Meddling", "++schedule.interval=step", "clip_norm=0.5"
    run = assert_as_eager(*job)
    assert calls == [(step, 1) for step in range(23) if not 5 <= step < 9]
    assert log(run).count("is not compiled") == 1 and "step 5, and any later one" in log(run)


def test_a_short_run_of_a_users_class_starts_eagerly_and_resumes_across_the_change(calls, monkeypatch):
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 30 * choices.WORK_AROUND_A_STEP)
    run = assert_resumes(25, *OWN_JOB, "epochs=2", "optim=adam")
    first = int(re.search(r"compiled engine from step (\d+)", log(run))[1])
    assert 25 < first == calls[0][0] < 46


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("model._target_=own.Twice", "a layer is used twice"),
        ("model._target_=own.Leaky", "its leaky_relu has no kernel"),
        ("model=resnet model.width=2", None),
        ("optim=rmsprop", None),
        ("callbacks=[{_target_:pytorch_lightning.Callback}]", None),
        ("precision=bf16", None),
    ],
)
def test_other_runs_stay_eager(calls, part, words):
    run = train(*(OWN_JOB if words else (*TINY, "epochs=1")), *part.split(), "batch_size=800")
    assert not calls and (words in log(run) if words else "compiled" not in log(run))


def test_a_faulty_piece_is_not_trusted(calls, monkeypatch):
    class Faulty(layers.Activation, name="faulty"):
        value = layers.Tanh.value

        def back(self, x, y, dy):
            return dy * (1 - y)

    monkeypatch.setitem(layers.ACTIVATIONS, "tanh", layers.ACTIVATIONS.pop("faulty"))
    run = assert_as_eager(*TINY, "epochs=1", "optim=sgd")
    assert not calls and "a compiled step differed from an eager one" in log(run)


def simulate(seconds_a_step, seconds=20):
    """The share of the best possible steps that a Pace takes, and its longest call."""
    paced, now, steps, best, longest = pace.Pace(4), 0.0, 0, 0.0, 0.0
    while now < seconds:
        count = paced.most_steps()
        paced.note(count, took := count * seconds_a_step(paced.threads, now))
        best += took / min(seconds_a_step(threads, now) for threads in (1, 2, 4))
        now, steps, longest = now + took, steps + count, max(longest, took)
    return steps / best, longest


@pytest.mark.parametrize(
    "seconds_a_step",
    [
        lambda threads, now: 1e-3 / threads,
        lambda threads, now: 1e-5 * threads,
        lambda threads, now: 1e-3 / threads if threads < 4 else 3e-3,  # a core is taken
        lambda threads, now: 3e-3 if threads > 1 and 5 < now < 12 else 1e-3 / threads,  # for a while
    ],
)
def test_the_pace_finds_the_quickest_threads_and_keeps_calls_short(seconds_a_step):
    share, longest = simulate(seconds_a_step)
    assert share > 0.8 and longest < 0.5
