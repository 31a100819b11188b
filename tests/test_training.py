import copy
import gc
import json
import logging
import os
import random
import signal
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import NOISY, PROGRAM, TINY, assert_identical, build, refused, scalars, train, weights, write
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import trainkit
from trainkit.config.compose import compose
from trainkit.data.batches import Batch
from trainkit.data.description import Description
from trainkit.data.fields import Array, Classes, Quantity
from trainkit.tasks import Task, Terms
from trainkit.training import recipe, schedules

OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.005),
    "adamw": lambda p: torch.optim.AdamW(p, 0.005, weight_decay=0.01),
    "sgd": lambda p: torch.optim.SGD(p, 0.03, momentum=0.9),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.001),
    "lbfgs": lambda p: torch.optim.LBFGS(p, history_size=10, line_search_fn="strong_wolfe"),
}
LOSSES = {
    "cross_entropy": F.cross_entropy,
    "nll": lambda out, y: F.nll_loss(out.log_softmax(1), y),
    "mse": lambda out, y: F.mse_loss(out, F.one_hot(y, 10).float()),
    "l1": lambda out, y: F.l1_loss(out, F.one_hot(y, 10).float()),
    "huber": lambda out, y: F.huber_loss(out, F.one_hot(y, 10).float()),
    "bce": lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 10).float()),
}


def plain_loop(overrides, make_optimizer, loss=F.cross_entropy, clip=lambda parameters: None):
    """The loop that one would write by hand, on trainkit's first weights and its batches."""
    parts = build(compose(["device=cpu", *overrides]))
    model, losses = copy.deepcopy(parts.model), []
    optimizer = make_optimizer(model.parameters())
    for epoch in range(parts.epochs):
        for x, y in (chunk.items for chunk in parts.batches().epoch(epoch)):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                value = loss(model(x), y)
                value.backward()
                clip(model.parameters())
                return value

            losses.append(optimizer.step(closure).item())
    return model.state_dict(), losses


PLAIN = (*TINY, "batch_size=500", "schedule=constant", "fast=false")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gives_a_plain_loops_weights(name):
    expected, losses = plain_loop([*PLAIN, f"optim={name}"], OPTIMIZERS[name])
    run = train(*PLAIN, f"optim={name}")
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=0)
    assert [value for _, value in scalars(run, "train/loss")] == pytest.approx(losses)
    assert run.metrics["train/loss"] == pytest.approx(np.average(losses[3:], weights=[500, 500, 437]))


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_gives_a_plain_loops_weights(name):
    expected, _ = plain_loop(PLAIN, OPTIMIZERS["adam"], LOSSES[name])
    torch.testing.assert_close(weights(train(*PLAIN, f"loss={name}")), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "clip"), [("clip_norm", torch.nn.utils.clip_grad_norm_), ("clip_value", torch.nn.utils.clip_grad_value_)]
)
def test_clipping_is_a_plain_loops(key, clip):
    expected, _ = plain_loop(PLAIN, OPTIMIZERS["sgd"], clip=lambda parameters: clip(parameters, 0.01))
    torch.testing.assert_close(weights(train(*PLAIN, "optim=sgd", f"{key}=0.01")), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss",
    [
        "loss.reduction=mean",
        "loss.reduction=sum",
        "loss.weight=[9,0,0,0,0,0,0,0,1,2] loss.label_smoothing=0.1",  # some parts of a step weigh nothing
        "loss=nll +loss.ignore_index=3",
        "loss=custom loss._target_=own.Wrapped loss.weight=[9,1,1,1,1,1,1,1,1,2]",
        "loss=custom loss._target_=own.ByRows loss.weight=[9,1,1,1,1,1,1,1,1,2]",
    ],
)
def test_accumulating_equals_a_larger_batch(loss):
    write(
        "own.py",
        """
        import torch

        class Wrapped(torch.nn.Module):
            def __init__(self, weight):
                super().__init__()
                self.inner = torch.nn.CrossEntropyLoss(weight)
            def forward(self, output, y):
                return 2 * self.inner(output, y)

        class ByRows(torch.nn.CrossEntropyLoss):
            def forward(self, output, y):
                return torch.nn.functional.cross_entropy(output, y, self.weight, reduction="none").mean()
        """,
    )
    common = (*TINY, "precision=64", *loss.split())
    large, small = train(*common, "batch_size=200"), train(*common, "batch_size=10", "accumulate=20")
    torch.testing.assert_close(weights(small), weights(large))
    assert (small.metrics["step"], small.metrics["train/loss"]) == pytest.approx((16, large.metrics["train/loss"]))


@pytest.mark.parametrize(
    ("counts", "overrides", "monitor"),
    [
        ([30, 70], [], "val/accuracy"),
        ([20, 80], [], "val/loss"),
        ([50, 50], ["loss=cross_entropy", "loss.weight=[1,2]"], "val/loss"),
        ([50, 50], ["data.val_size=0"], "train/loss"),
    ],
)
def test_the_default_monitor_sees_a_rare_class(counts, overrides, monitor):
    np.savez("a.npz", x=np.linspace(0, 1, 100), y=np.repeat([0, 1], counts))
    header = trainkit.check("data=arrays", "data.path=a.npz", *overrides)
    assert f"best by {monitor}" in header and ("unchecked" in header) == (monitor == "train/loss")


def test_a_batch_whose_classes_all_weigh_nothing_is_no_divergence():
    run = train(*TINY, "loss.weight=[0,0,0,0,0,0,0,0,1,1]", "batch_size=8", "epochs=1")
    assert run.metrics["val/loss"] < 0.3


def test_the_kept_epoch_finds_a_rare_class():
    x = np.random.default_rng(0).normal(size=(3000, 4))
    frame = pd.DataFrame(x, columns=[*"abcd"]).assign(y=(x[:, 0] + x[:, 1] > 3.2).astype(int))
    frame.to_csv("t.csv", index=False)
    run = train("data=table", "data.path=t.csv", "data.target=y", "loss.weight=[1,99]", "epochs=8")
    assert run.predict(frame)[frame.y == 1].mean() > 0.8


def test_a_model_in_eval_mode_trains_in_training_mode_but_for_its_frozen_parts():
    write(
        "net.py",
        """
        from torch import nn

        def Net(mode):
            frozen = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Dropout()).requires_grad_(False).eval()
            head = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10)).train(mode)
            return nn.Sequential(frozen, head)
        """,
    )
    runs = [train("data.size=8", "epochs=2", "model._target_=net.Net", f"model.mode={m}") for m in ("true", "false")]
    assert_identical(*runs)
    assert [weights(runs[1])[f"{name}.num_batches_tracked"] for name in ("0.1", "1.0")] == [0, 46]


def test_a_model_may_change_its_input_in_place_but_not_leave_a_lazy_layer_unused():
    write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self, in_place, spare=False):
                super().__init__(64, 10)
                self.in_place, self.position = in_place, torch.nn.Parameter(torch.zeros(8))
                self.spare = torch.nn.LazyLinear(3) if spare else None
            def forward(self, x):
                return super().forward((x.add_(self.position) if self.in_place else x + self.position).flatten(1))
        """,
    )
    common = "data.size=8", "epochs=1", "accumulate=2", "model._target_=net.Net"
    assert "lazy layer spare is never called" in refused(*common, "model.in_place=true", "model.spare=true")
    assert_identical(*(train(*common, f"model.in_place={flag}") for flag in ("true", "false")))


def test_the_same_seed_gives_the_same_weights():
    first = train(*NOISY, "epochs=1", "seed=0")
    torch.rand(3)
    assert_identical(first, train(*NOISY, "epochs=1", "seed=0"))
    assert not torch.equal(weights(first)["1.weight"], weights(train(*NOISY, "epochs=1", "seed=1"))["1.weight"])


def test_how_many_steps_share_a_call_changes_nothing(monkeypatch):
    common = (*NOISY, "epochs=2", "data.augment=true")
    chunked = train(*common)
    assert_identical(chunked, train(*common, "callbacks=[{_target_:pytorch_lightning.Callback}]"))
    monkeypatch.setattr(recipe, "MOST_STEPS_IN_CHUNK", 5)
    assert_identical(chunked, train(*common))


def test_a_last_batch_of_one_row_does_not_break_batch_norm():
    assert train(*NOISY, "epochs=1", "batch_size=718").metrics["step"] == 2
    assert train(*TINY, "epochs=1", "batch_size=718").metrics["step"] == 3


def test_batch_norm_on_single_rows_is_refused():
    assert "Raise batch_size" in refused(*NOISY, "batch_size=1")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("64", torch.float64), ("bf16", torch.float32), ("16", torch.float32)]
)
def test_every_precision_learns(precision, dtype):
    run = train(*TINY, f"precision={precision}", "clip_norm=1")
    assert run.model.dense1.weight.dtype == dtype
    assert run.metrics["test/accuracy"] > 0.8
    assert run.metrics["test/loss"] != train(*TINY, "clip_norm=1").metrics["test/loss"]


def test_onecycle_has_torchs_rates():
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], 0.1) for _ in range(2))
    pair = schedules.onecycle(ours, 50), torch.optim.lr_scheduler.OneCycleLR(theirs, 0.1, 50)
    for _ in range(50):
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
        for optimizer, schedule in zip((ours, theirs), pair):
            optimizer.step()
            schedule.step()


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("schedule=constant", [1, 1, 1, 1]),
        ("schedule=cosine", [1, 0.853553, 0.5, 0.146447]),
        ("schedule=cosine schedule.warmup=0.5", [0.5, 1, 1, 0.5]),
        ("schedule=step schedule.step_size=2", [1, 1, 0.1, 0.1]),
        ("schedule=plateau schedule.patience=0 +schedule.eps=0", [1, 1, 0.5, 0.25]),
        (
            "schedule=custom schedule._target_=torch.optim.lr_scheduler.ExponentialLR schedule.gamma=0.5",
            [1, 0.5, 0.25, 0.125],
        ),
    ],
)
def test_schedules_set_the_rates(overrides, rates):
    run = train(*TINY, "epochs=4", "batch_size=full", "optim.lr=1e-9", *overrides.split())
    assert [value * 1e9 for _, value in scalars(run, "train/lr")] == pytest.approx(rates, rel=1e-5)


def test_the_best_epoch_is_kept_and_tested_once_and_patience_stops_the_run(monkeypatch):
    scored, original = [], Task.score
    monkeypatch.setattr(Task, "score", lambda *given, **more: scored.append(given[2]) or original(*given, **more))
    run = train(*TINY, "epochs=60", "patience=3", "optim.lr=0.1", "schedule=constant", "monitor=val/loss")
    losses = [value for _, value in scalars(run, "val/loss")]
    assert run.metrics["epoch"] == len(losses) == run.metrics["best_epoch"] + 3 < 60
    assert (np.argmin(losses) + 1, min(losses)) == pytest.approx((run.metrics["best_epoch"], run.metrics["val/loss"]))
    assert scored == ["test"]
    assert run.evaluate()["test/loss"] == run.metrics["test/loss"]
    assert not torch.equal(weights(run, "best")["dense1.bias"], weights(run)["dense1.bias"])


def score_in_batches(loss, target, output, y):
    description = Description("arrays", Array([1], "float32"), target)
    task = Task.BY_TARGET[type(target)](torch.nn.Identity(), loss, description, Terms())
    return task.score((Batch(*pair, len(pair[1])) for pair in zip(output.split(17), y.split(17))), "s", "s/log_loss")


@given(st.integers(2, 8), st.integers(0, 1000))
def test_metrics_agree_with_scikit_learn(classes, seed):
    random = torch.Generator().manual_seed(seed)
    output, y = torch.randn(40, classes, generator=random), torch.randint(classes, (40,), generator=random)
    found = score_in_batches(torch.nn.CrossEntropyLoss(), Classes(classes=list(map(str, range(classes)))), output, y)
    p = output.double().softmax(1).numpy()
    expected = {"s/loss": sk.log_loss(y, p, labels=range(classes)), "s/accuracy": sk.accuracy_score(y, p.argmax(1))}
    expected["s/log_loss"] = expected["s/loss"]
    expected["s/f1"] = sk.f1_score(y, p.argmax(1), average="macro")
    if classes == 2:
        expected |= {"s/auroc": sk.roc_auc_score(y, p[:, 1]), "s/precision": sk.precision_score(y, p.argmax(1))}
        expected |= {"s/recall": sk.recall_score(y, p.argmax(1))}
        expected |= {"s/average_precision": sk.average_precision_score(y, p[:, 1])}
    expected |= {"s/top5": sk.top_k_accuracy_score(y, p, k=5, labels=range(classes))} if classes > 5 else {}
    assert found == pytest.approx(expected, rel=1e-5)

    y = torch.randn(40, 2, generator=random).double() * 3 + 5
    found = score_in_batches(torch.nn.MSELoss(), Quantity(["a", "b"], center=[9, 0], scale=[2, 5]), output[:, :2], y)
    predicted = output[:, :2].numpy() * [2, 5] + [9, 0]
    expected = [
        sk.mean_squared_error(y, predicted) ** 0.5,
        sk.mean_absolute_error(y, predicted),
        sk.r2_score(y, predicted),
    ]
    assert [found["s/rmse"], found["s/mae"], found["s/r2"]] == pytest.approx(expected, rel=1e-5)


def test_callbacks_see_every_step_and_can_log_and_stop():
    write(
        "spy.py",
        """
        import json, pytorch_lightning as pl

        class Spy(pl.Callback):
            seen = []
            def on_before_optimizer_step(self, trainer, module, optimizer):
                assert module.model.dense1.weight.grad is not None
            def on_train_batch_end(self, trainer, module, outputs, batch, index):
                x, y = batch
                self.seen.append([trainer.current_epoch, index, trainer.global_step, len(y)])
            def on_validation_end(self, trainer, module):
                json.dump(self.seen, open("seen.json", "w"))
            def on_train_epoch_end(self, trainer, module):
                module.log("mine", trainer.callback_metrics["val/accuracy"])
        """,
    )
    stopper = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/loss,patience:1,min_delta:100}"
    run = train(*TINY, "epochs=9", "batch_size=1000", f"callbacks=[{{_target_:spy.Spy}},{stopper}]")
    assert json.loads(Path("seen.json").read_text()) == [
        [0, 0, 1, 1000],
        [0, 1, 2, 437],
        [1, 0, 3, 1000],
        [1, 1, 4, 437],
    ]
    assert [v for _, v in scalars(run, "mine")] == [v for _, v in scalars(run, "val/accuracy")]
    assert run.metrics["epoch"] == 2


@pytest.mark.parametrize(
    ("option", "steps", "validations"),
    [("max_steps=30", 30, 2), ("limit_train_batches=5", 10, 2), ("val_check_interval=10", 46, 5),
     ("check_val_every_n_epoch=5", 46, 1), ("num_sanity_val_steps=2", 46, 2), ("fast_dev_run=true", 1, 1),
     ("limit_val_batches=0.5", 46, 2), ("limit_val_batches=0", 46, 1)],
)  # fmt: skip
def test_trainer_options_count_steps(option, steps, validations):
    run = train(*TINY, f"trainer.{option}")
    assert (run.metrics["step"], len(scalars(run, "val/loss"))) == (steps, validations)


def test_python_calls_leave_the_process_as_they_found_it():
    frozen = gc.get_freeze_count()

    def state():
        return (
            os.getcwd(), dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(),
            np.random.get_state()[1].tolist(), torch.are_deterministic_algorithms_enabled(), list(warnings.filters),
            torch.backends.cudnn.deterministic, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
            logging.getLogger("pytorch_lightning").level, list(logging.getLogger().handlers),
            gc.isenabled(), gc.get_freeze_count() > frozen,
        )  # fmt: skip

    before = state()
    train(*TINY, "threads=2", "precision=64", "trainer.deterministic=true").predict(np.zeros((1, 8, 8), np.uint8))
    assert state() == before


@pytest.mark.draws
def test_slnn_curve_fits_the_sine():
    run = train("experiment=slnn_curve")
    x = torch.linspace(0, 1, 100, dtype=torch.float64)[None]
    loss = (run.model(x) - (2 * torch.pi * x).sin()).square().sum().item()
    assert loss == pytest.approx(run.metrics["train/loss"], rel=1e-3, abs=1e-25) and loss < 1e-5
    assert [step for step, _ in scalars(run, "train/loss")] == list(range(100, 10_001, 100))
    assert (run.path / "fit.png").exists()


def test_lenet_sgd_is_plain_sgd_on_squared_error():
    overrides = ("experiment=lenet_sgd", "epochs=1", "fast=false", "data.size=16")
    expected, _ = plain_loop(overrides, lambda p: torch.optim.SGD(p, 0.01), LOSSES["mse"])
    torch.testing.assert_close(weights(train(*overrides)), expected, rtol=0, atol=0)


def test_the_main_job():
    done = subprocess.run([*PROGRAM, "model=lenet", "optim=adam"], capture_output=True, text=True, check=True)
    printed = done.stdout + done.stderr
    assert len(printed.splitlines()) < 40
    assert not any(noise in printed for noise in ("Tip", "arning", "\x1b", "\r", "GPU available"))
    run = Path(done.stdout.split("run: ")[1].strip())
    found = json.loads((run / "metrics.json").read_text())
    assert found["status"] == "finished" and found["test/accuracy"] >= 0.96
    expected = {"config.yaml", "run.json", "metrics.json", "curves.png", "train.log", "best.ckpt", "last.ckpt"}
    assert expected <= {path.name for path in run.rglob("*")}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there():
    assert "device=gpu cannot be used" in refused("device=gpu")
