"""The GPU path, as far as a machine without one can show it."""

import dataclasses
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import TINY, assert_identical, build, refused, train, weights, write
from pytorch_lightning.strategies import DDPStrategy
from test_pairs import DATA, OWN
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainkit
from trainkit import devices
from trainkit.config.compose import compose
from trainkit.config.usercode import UserCode
from trainkit.devices import Ranks
from trainkit.engines.fast import choices
from trainkit.errors import RunFailed
from trainkit.jobs import ranks
from trainkit.training import fit
from trainkit.training.task_state import TaskState

aten = torch.ops.aten
META = torch.device("meta")
# On a GPU, their gradients are sums in no fixed order.
ATOMIC = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_, aten.index_put, aten.index_put_}


class Elsewhere(TorchDispatchMode):
    """Holds `meta` tensors to a GPU's rules, and lists each operation that would make the CPU wait for it."""

    def __init__(self):
        super().__init__()
        self.waits, self.seen = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operation = kwargs or {}, func.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        away = any(tensor.is_meta for tensor in tensors)
        self.seen |= {operation} if away else set()
        if operation is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            self.waits.append(func)
            if away:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif away and operation is aten._local_scalar_dense:
            self.waits.append(func)
            return 0.0 if args[0].is_floating_point() else 0
        elif away and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise AssertionError(f"{func} mixes tensors on the device with ones on the CPU")
        return func(*args, **kwargs)  # one whose result's size depends on values raises


@pytest.mark.parametrize(
    ("data", "overrides"),
    [
        *((data, "") for data in DATA),
        ("digits", "model=slnn loss=mse optim=sgd"),
        ("digits", "model=mlp model.dropout=0.1 loss=bce optim=rmsprop"),
        ("digits", "model=sequential loss=nll accumulate=2 batch_size=300 loss.weight=[1,2,1,1,1,1,1,1,1,1]"),
        ("images", "model=resnet data.augment=true clip_norm=1 clip_value=1 optim=adamw precision=64"),
    ],
)
def test_every_model_and_kind_of_data_keeps_its_step_on_the_device(monkeypatch, data, overrides):
    write("own.py", OWN)
    monkeypatch.setattr(devices, "choose", lambda *arguments: META)
    config = compose([f"data={data}", *DATA[data]()[0], "fast=false", "folds=1", *overrides.split()])
    with UserCode(config).importable(), Elsewhere() as device:
        recipe = build(config)
        for room in (0, 1 << 30):  # the data on the CPU, then on the device
            recipe = dataclasses.replace(recipe, data=recipe.data.to(META, room))
            state, split = TaskState(recipe), [*recipe.data.splits.values()][-1]
            batches = next(iter(next(recipe.batches().epoch(0)).steps))
            device.waits.clear()
            device.seen.clear()
            assert state.engine.step(batches).is_meta
            assert not device.waits and not device.seen & ATOMIC
            assert "s/loss" in recipe.task.score(recipe.task.scoring(split), "s")
            assert next(recipe.task.answers(split))[0].shape[1] == recipe.data.description.target.width


def test_that_check_sees_a_tensor_left_behind_and_a_wait():
    x = torch.ones(3, device=META)
    with Elsewhere() as device:
        x.sum().item()
        with pytest.raises(AssertionError, match="mixes tensors"):
            x + torch.ones(3)
    assert len(device.waits) == 1


def test_splits_share_one_copy_of_their_inputs_if_it_fits():
    data = build(compose(TINY)).data
    moved = data.to(META, data.splits["train"].x.nbytes).splits
    assert moved["train"].x.is_meta and moved["train"].x is moved["val"].x is moved["test"].x
    assert data.to(META, 1000).splits["train"].x.is_cpu


def test_a_step_survives_ddp_moving_its_inputs(monkeypatch):
    class AsOnAGpu(DDPStrategy):
        def _setup_model(self, model):
            wrapped = super()._setup_model(model)
            wrapped.device_ids = [0]
            return wrapped

    job, original = (*TINY, "callbacks=[{_target_:pytorch_lightning.Callback}]"), fit.pl.Trainer
    alone = train(*job)
    monkeypatch.setattr(fit.pl, "Trainer", lambda **options: original(**options, strategy=AsOnAGpu()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ranks.LOOPBACK)
    with ranks.connected(compose(["device=cpu"]), Ranks(), Path("meet").absolute().as_uri()):
        assert_identical(train(*job), alone)


def test_a_rank_that_fails_alone_does_not_wait_for_the_others(monkeypatch):
    left = []
    monkeypatch.setattr(dist, "init_process_group", lambda *arguments, **options: None)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: left.append(1))
    with pytest.raises(RunFailed), ranks.connected(compose(["device=cpu"]), Ranks(1, 2, 1), ""):
        raise RunFailed("out of memory")
    assert not left
    with ranks.connected(compose(["device=cpu"]), Ranks(1, 2, 1), ""):
        pass
    assert left


def test_the_job_ends_when_one_rank_fails_and_the_first_waits_for_good(monkeypatch):
    write(
        "stuck.py",
        """
        import time, pytorch_lightning as pl

        class Stuck(pl.Callback):
            def on_train_batch_end(self, trainer, *rest):
                if trainer.global_rank:
                    raise MemoryError
                time.sleep(600)  # as inside a collective of NCCL's, which never hears that its peer has gone
        """,
    )
    monkeypatch.setattr(ranks, "GRACE", 0.1)
    with pytest.raises(RunFailed, match="out of memory"):
        train(*TINY, "device.count=2", "callbacks=[{_target_:stuck.Stuck}]", "out=run")
    assert trainkit.load("run").metrics["status"] == "failed"


@pytest.fixture
def card(monkeypatch):
    """One card that works, until a test says otherwise."""

    def describe(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer if callable(answer) else lambda *_, answer=answer: answer)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    describe(
        is_available=True, device_count=1, get_device_capability=(8, 6), get_arch_list=["sm_75", "sm_80", "sm_90a"]
    )
    return describe


def test_an_old_driver_is_named_in_the_header_or_the_error(card):
    def old_driver():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040). Please update it. See..."
        )

    def warns_once(told=[]):  # noqa: B006
        if not told:
            told.append(warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1))
        return False

    card(is_available=warns_once, init=old_driver)
    for _ in range(2):
        header = trainkit.check(*TINY)
        assert "device  cpu" in header and "the GPU is not used: " in header and "too old" in header
    assert "too old (found version 11040). Please update it. Use" in refused("device=gpu")
    assert "GPU" not in trainkit.check(*TINY, "device=cpu")
    card(device_count=0)
    assert "GPU" not in trainkit.check(*TINY)


@pytest.mark.parametrize(
    ("capability", "built", "works"),
    [((8, 6), ["sm_80"], True), ((6, 1), ["sm_75", "compute_75"], False), ((12, 0), ["sm_90"], False),
     ((12, 0), ["sm_90", "compute_90"], True), ((10, 0), ["sm_100"], True), ((9, 4), ["gfx942"], True)],
)  # fmt: skip
def test_a_card_that_torch_has_no_kernels_for_is_not_chosen(card, capability, built, works):
    card(get_device_capability=capability, get_arch_list=built)
    assert (devices.choose("auto", "32").type == "cuda") == works
    assert works or "no kernels for its compute capability" in devices.idle_gpu("32")


def test_emulated_bf16_does_not_count(card):
    card(is_bf16_supported=lambda including_emulation=True: including_emulation)
    assert (devices.lacks("gpu", "bf16"), devices.lacks("gpu", "16")) == ("this GPU has no bf16", None)


def test_srun_may_give_each_task_a_gpu_of_its_own(card, monkeypatch):
    with pytest.raises(trainkit.Mistake, match="1 GPUs are visible"):
        devices.choose("gpu", "32", 4, 3)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert devices.choose("gpu", "32", 4, 3) == torch.device("cuda", 0)
    card(device_count=4)
    assert devices.choose("gpu", "32", 4, 3) == torch.device("cuda", 3)


def test_the_devices_generator_is_seeded_before_the_model_is_built(monkeypatch):
    seeds = []
    monkeypatch.setattr(devices, "seed", lambda device, value: seeds.append(value))
    for seed in (0, 0, 1):
        build(compose([*TINY, f"seed={seed}"]))
    assert seeds[0] == seeds[1] != seeds[2]


def test_sgd_at_precision_16_keeps_its_momentum_sound_when_the_first_step_is_skipped(monkeypatch):
    original = choices.optimizer_options

    def as_on_a_gpu(recipe):
        with monkeypatch.context() as patch:
            patch.setattr(recipe.task, "device", torch.device("cuda", 0))
            return original(recipe)

    job = (
        *TINY,
        "epochs=1",
        "optim=sgd",
        "optim.lr=0.001",
        "loss.reduction=sum",
        "precision=16",
    )  # the scaled sum overflows
    plain = train(*job, "fast=false", "trainer.deterministic=true")
    monkeypatch.setattr(choices, "optimizer_options", as_on_a_gpu)
    # That mode fills uninitialised memory with NaN.
    torch.testing.assert_close(weights(train(*job, "trainer.deterministic=true")), weights(plain))


def test_a_real_warning_from_a_library_is_shown_and_nothing_else_is():
    write(
        "net.py",
        "from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.LogSoftmax())",
    )
    with warnings.catch_warnings(record=True, action="always") as shown:
        run = train("data.size=8", "epochs=1", "model._target_=net.Net", "data.val_size=0")
        trainkit.resume(run.path, "epochs=2", quiet=True)
    assert {str(each.message)[:25] for each in shown if each.category is not DeprecationWarning} == {
        "Implicit dimension choice"
    }


def test_a_run_works_after_the_user_has_set_cudnns_precision_and_leaves_it_so():
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    try:
        assert train(*TINY, "epochs=1").export("m.pt2").exists()
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        cudnn.allow_tf32 = True


@pytest.mark.usefixtures("slow_rows")
def test_spawned_workers_start_once_and_a_lambda_does_without_them(monkeypatch, capsys):
    write(
        "mine.py",
        """
        import os, torch

        class Rows(torch.utils.data.Dataset):
            targets = [n % 2 for n in range(330)]
            def __init__(self, inline):
                self.transform = (lambda x: x.abs()) if inline else torch.abs
            def __len__(self):
                return 330
            def __getitem__(self, row):
                open(f"read-by-{os.getpid()}", "w").close()
                return self.transform(torch.randn(4) + row % 2), row % 2
        """,
    )
    job = "data=custom", "data._target_=mine.Rows", "data.workers=1", "data.test_size=0", "epochs=3", "fast=false"
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: "spawn")
    without = train(*job, "data.inline=true")
    assert len(list(Path().glob("read-by-*"))) == 1 and "cannot be pickled" in capsys.readouterr().err
    assert_identical(train(*job, "data.inline=false"), without)
    assert len(list(Path().glob("read-by-*"))) == 2
