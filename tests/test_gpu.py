"""These skip without a CUDA GPU."""

import json

import numpy as np
import pytest
import torch
from helpers import NOISY, TINY, assert_identical, customers, stop_at, train, weights

import trainkit

pytestmark = pytest.mark.gpu
HARD = (*NOISY, "device=gpu", "epochs=3", "clip_norm=1", "data.augment=true")


def assert_graphed(run):
    assert json.loads((run.path / "run.json").read_text())["speed"]["cuda_graph"]
    assert "without a CUDA graph" not in (run.path / "train.log").read_text()


def test_auto_takes_the_gpu_and_the_main_job_learns():
    run = train("device=auto")
    assert json.loads((run.path / "run.json").read_text())["device"] == torch.cuda.get_device_name()
    assert_graphed(run)
    assert run.metrics["test/accuracy"] >= 0.96
    assert all(value.is_cpu for value in weights(run).values())


def test_the_gpu_gives_the_cpus_weights():
    torch.testing.assert_close(*(weights(train(*TINY, "precision=64", f"device={kind}")) for kind in ("gpu", "cpu")))


@pytest.mark.parametrize("overrides", ["optim=sgd", "optim=adamw optim.eps=1e-3 accumulate=2"])
def test_a_graph_gives_the_eager_weights(overrides):
    graphed = train(*HARD, *overrides.split())
    assert_graphed(graphed)
    torch.testing.assert_close(
        weights(graphed), weights(train(*HARD, *overrides.split(), "fast=false")), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_a_resume_is_exact(precision):
    stop_at(30, train, *HARD, f"precision={precision}", "out=run")
    assert_identical(trainkit.resume("run", quiet=True), train(*HARD, f"precision={precision}"))


def test_a_gpu_run_predicts_exports_and_continues_on_the_cpu():
    customers().to_csv("t.csv", index=False)
    run = train("data=table", "data.path=t.csv", "data.target=spend", "device=gpu", "epochs=20")
    assert np.abs(run.predict(customers()) - customers().spend).mean() < 200
    assert run.export("m.pt2").exists()
    assert trainkit.resume(run.path, "device=cpu", "epochs=21", quiet=True).metrics["epoch"] == 21


def test_two_gpus_give_the_weights_of_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    runs = [train(*TINY, "device=gpu", "precision=64", f"device.count={count}") for count in (1, 2)]
    torch.testing.assert_close(*map(weights, runs))
