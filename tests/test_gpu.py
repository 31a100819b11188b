"""These skip without a CUDA GPU. `make gpu-check DEVICE=cpu` rehearses them on the CPU."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import GPU, NOISY, REPO, TINY, assert_identical, customers, scalars, stop_at, train, weights, write

import trainkit

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(GPU != "gpu", reason="a CPU cannot rehearse it")
DEVICE = f"device={GPU}"
HARD = (*NOISY, DEVICE, "epochs=3", "clip_norm=1", "data.augment=true")
TABLE = ("data=table", "data.path=t.csv", "data.target=spend", DEVICE)


def log(run):
    return (run.path / "train.log").read_text()


def assert_graphed(run):
    assert json.loads((run.path / "run.json").read_text())["speed"].get("cuda_graph", False) == (GPU == "gpu")
    assert "without a CUDA graph" not in log(run)


def assert_as_without_speed_ups(run, *overrides):
    plain = train(*overrides, "fast=false")
    torch.testing.assert_close(weights(run), weights(plain), rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(scalars(run, "train/grad_norm"), scalars(plain, "train/grad_norm"), rtol=1e-2)


@pytest.mark.draws
def test_auto_takes_the_gpu_and_the_main_job_learns_with_no_warning(recwarn):
    run = train("device=auto" if GPU == "gpu" else DEVICE)
    name = torch.cuda.get_device_name() if GPU == "gpu" else "cpu"
    assert json.loads((run.path / "run.json").read_text())["device"] == name
    assert_graphed(run)
    assert run.metrics["test/accuracy"] >= 0.96
    assert all(value.is_cpu for value in weights(run).values())
    assert not [str(each.message) for each in recwarn if not issubclass(each.category, DeprecationWarning)]


@pytest.mark.parametrize("job", ["vae ema=0.9", "unet data.count=60", "two_inputs data.count=400", "gan"])
def test_the_examples_train_and_resume_there(job):
    shutil.copytree(REPO / "examples", ".", dirs_exist_ok=True)
    job = *f"experiment={job}".split(), DEVICE, "epochs=2"
    whole = train(*job)
    stop_at(4, train, *job, "out=run")
    torch.testing.assert_close(weights(trainkit.resume("run", quiet=True)), weights(whole), rtol=1e-3, atol=1e-4)


def test_the_gpu_gives_the_cpus_weights():
    torch.testing.assert_close(*(weights(train(*TINY, "precision=64", f"device={kind}")) for kind in (GPU, "cpu")))


@pytest.mark.parametrize(
    "overrides",
    [
        "optim=sgd",
        "optim=adamw optim.eps=1e-3 accumulate=2",
        "optim=sgd clip_norm=null batch_size=479",
        "optim=sgd accumulate=2 loss.weight=[3,1,1,1,1,1,1,1,1,2]",
    ],
)
def test_a_graph_gives_the_eager_weights_and_gradient_norms(overrides):
    graphed = train(*HARD, *overrides.split())
    assert_graphed(graphed)
    assert_as_without_speed_ups(graphed, *HARD, *overrides.split())


def test_a_users_own_class_is_graphed_too():
    write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.out = torch.nn.Conv2d(1, 4, 3), torch.nn.LazyLinear(10)
            def forward(self, x):
                return self.out(self.conv(x).relu().view(x.size(0), -1))
        """,
    )
    job = "model._target_=net.Net", "data.size=8", "epochs=2", "optim=sgd", DEVICE
    first = train(*job)
    assert_graphed(first)
    torch.rand(3, device="cuda" if GPU == "gpu" else "cpu")
    assert_identical(train(*job), first)  # its lazy layer starts from the seed
    assert_as_without_speed_ups(first, *job)


def test_a_loss_that_waits_for_the_gpu_is_never_captured():
    job = *HARD, "optim=sgd", "loss.weight=[3,1,1,1,1,1,1,1,1,2]", "loss.label_smoothing=0.1"
    run = train(*job)
    assert "the capture failed" not in log(run)
    assert_as_without_speed_ups(run, *job)


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_a_resume_is_exact(precision):
    stop_at(30, train, *HARD, f"precision={precision}", "out=run")
    assert_identical(trainkit.resume("run", quiet=True), train(*HARD, f"precision={precision}"))


def test_sgd_learns_at_precision_16_when_its_first_steps_are_skipped():
    job = *TINY, DEVICE, "optim=sgd", "optim.lr=0.001", "loss.reduction=sum", "precision=16"  # the scaled sum overflows
    first = train(*job)
    assert_identical(train(*job), first)
    assert first.metrics["test/accuracy"] > 0.7


def test_a_table_run_repeats_predicts_exports_and_continues_on_the_cpu():
    customers().to_csv("t.csv", index=False)
    run = train(*TABLE, "epochs=20")
    assert_graphed(run)
    assert_identical(train(*TABLE, "epochs=20"), run)
    assert np.abs(run.predict(customers()) - customers().spend).mean() < 200
    assert run.export("m.pt2").exists()
    assert trainkit.resume(run.path, "device=cpu", "epochs=21", quiet=True).metrics["epoch"] == 21


@real_gpu
def test_a_step_that_fills_the_memory_fits_as_it_does_without_speed_ups(monkeypatch):
    def peak(*more):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run = train("model=resnet", "model.width=64", "batch_size=700", "epochs=4", DEVICE, *more)
        return torch.cuda.max_memory_reserved(), run

    plain = peak("fast=false")[0]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (plain, plain))  # a card that it just fits
    default, run = peak()
    assert default <= 1.1 * plain and "that are free" in log(run)


def test_two_devices_give_the_weights_of_one():
    if GPU == "gpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    runs = [train(*TINY, DEVICE, "precision=64", f"device.count={count}") for count in (1, 2)]
    torch.testing.assert_close(*map(weights, runs))


@real_gpu
def test_ddp_with_nccl_runs_on_one_gpu():
    """All of the path for several GPUs that one can show."""
    from pytorch_lightning.strategies import DDPStrategy

    from trainkit.config.compose import compose
    from trainkit.devices import Ranks
    from trainkit.jobs import ranks
    from trainkit.training import fit

    job, original = (*TINY, DEVICE, "precision=64", "callbacks=[{_target_:pytorch_lightning.Callback}]"), fit.pl.Trainer
    alone = train(*job)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit.pl, "Trainer", lambda **options: original(**options, strategy=DDPStrategy()))
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, ranks.LOOPBACK)
        with ranks.connected(compose(job), Ranks(), (alone.path / "meet").as_uri()):
            torch.testing.assert_close(weights(train(*job)), weights(alone))
