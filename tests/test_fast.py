"""Which models get the speed-ups, and that they change no result."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from chains import needs_kernels
from helpers import NOISY, REPO, TINY, assert_identical, customers, scalars, stop_at, train, weights, write
from torch.utils.flop_counter import FlopCounterMode

import trainkit
from trainkit.engines import speed
from trainkit.engines.eager import Engine
from trainkit.engines.fast import building, choices, dynamo, fused, paths
from trainkit.engines.fast.adam import DirectAdam
from trainkit.engines.fast.cuda_graph import GraphedStep
from trainkit.engines.fast.fusing import where_it_suits
from trainkit.engines.fast.proof import Proof
from trainkit.engines.fast.survey import multiply_adds
from trainkit.models import MLP, LeNet, ResNet


@pytest.fixture(autouse=True)
def no_compiled_engine(monkeypatch):
    """These are the runs that it cannot take."""
    monkeypatch.setattr(choices, "may_compile", lambda work: False)


@pytest.fixture
def chains(monkeypatch):
    """The layers of each forward pass that the kernels take."""
    seen, original = [], fused.Fused.forward
    monkeypatch.setattr(
        fused.Fused, "forward", lambda *call, keep: seen.append(call[0].layers) or original(*call, keep)
    )
    return seen


def log(run):
    return (run.path / "train.log").read_text()


def chosen(run):
    return json.loads((run.path / "run.json").read_text())["speed"]


@needs_kernels
def test_lenet_on_the_kernels_is_the_plain_lenet(monkeypatch):
    monkeypatch.setattr(dynamo, "trace", None)
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    fast, plain = (train("epochs=1", "optim=sgd", f"fast={flag}") for flag in ("true", "false"))
    assert (chosen(fast)["kernels_from_step"], list(chosen(plain))) == (0, ["threads"])
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-3, atol=1e-5)
    assert not torch.equal(weights(fast)["conv1.weight"], weights(plain)["conv1.weight"])
    assert type(fast.model) is LeNet
    assert "training uses the kernels" in log(fast) and "validation uses the kernels" in log(fast)


@needs_kernels
def test_a_table_trains_and_predicts_on_the_kernels_as_it_does_without(monkeypatch, chains):
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    monkeypatch.setattr(building, "PREDICTING_FOR_A_COMPILE", 1)
    customers().to_csv("t.csv", index=False)
    job = "data=table", "data.path=t.csv", "data.target=churn", "epochs=2", "optim=sgd", "model.dropout=0"
    fast, plain = (train(*job, f"fast={flag}") for flag in ("true", "false"))
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-3, atol=1e-5)
    chains.clear()
    torch.testing.assert_close(fast.probabilities("t.csv"), plain.probabilities("t.csv"), rtol=0, atol=1e-4)
    assert {type(layers[0]).__name__ for layers in chains} == {"MixedRamps"}


OWN = """
    import pytorch_lightning as pl
    import torch
    import torch.nn.functional as F
    from torch import nn

    SCALE, CALLS = 1.0, []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 4, 3), nn.Linear(36, 10)

        def forward(self, x):
            return self.head(F.max_pool2d(F.relu(self.conv(x)), 2).view(x.size(0), -1)) * SCALE

    class Counting(Net):
        def forward(self, x):
            CALLS.append(1)
            return super().forward(x) * (1 + len(CALLS) % 3)

    class Anneal(pl.Callback):
        def on_train_batch_start(self, trainer, *rest):
            global SCALE
            SCALE = 1 + trainer.global_step / 10 if 3 <= trainer.global_step < 15 else 1.0

    class Curvature(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            (gradient,) = torch.autograd.grad(loss, module.model.conv.weight, create_graph=True)
            gradient.square().sum().backward(retain_graph=True)

    class Warming(nn.Module):
        calls = 0

        def forward(self, output, target):
            self.calls += 1
            return F.cross_entropy(output * (1 + self.calls / 10), target)

    def scaled():
        return lambda output, target: F.cross_entropy(output * SCALE, target)

    class Scaling(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            global SCALE
            SCALE = 1.0 + self.last_epoch
            return self.base_lrs
"""
OWN_JOB = ("model=custom", "model._target_=own.Net", "data.size=8", "epochs=1", "optim=sgd")


@pytest.fixture
def kernels_at_once(monkeypatch):
    write("own.py", OWN)
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)


@needs_kernels
@pytest.mark.parametrize("job", [("epochs=1",), OWN_JOB])
def test_a_short_run_captures_and_compiles_nothing(monkeypatch, job):
    write("own.py", OWN)
    monkeypatch.setattr(paths, "prove", None)
    run = train(*job)
    assert chosen(run)["kernels_from_step"] > run.metrics["step"]


@needs_kernels
def test_a_global_that_a_callback_moves_is_followed_in_each_run_and_resumes_exactly(kernels_at_once):
    job = (*OWN_JOB, "callbacks=[{_target_:own.Anneal}]")
    stop_at(13, train, *job, "out=stopped")
    fast, plain = train(*job), train(*job, "fast=false")
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-4, atol=1e-6)
    assert "training uses the kernels" in log(fast) and log(fast).count("own Python at step 3,") == 1
    assert_identical(trainkit.resume("stopped", quiet=True), fast)


@needs_kernels
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_global_that_a_schedule_moves_is_followed(kernels_at_once, interval):
    schedule = "schedule=custom", "schedule._target_=own.Scaling", f"++schedule.interval={interval}"
    fast, plain = (train(*OWN_JOB, *schedule, "epochs=2", "batch_size=500", f"fast={on}") for on in ("true", "false"))
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-4, atol=1e-6)
    assert f"own Python at step {1 if interval == 'step' else 3}," in log(fast)


@needs_kernels
def test_the_guards_are_checked_only_where_the_users_code_can_have_run(kernels_at_once, monkeypatch):
    training, original = [], Proof.inputs
    monkeypatch.setattr(
        Proof, "inputs", lambda proof, x: training.append(torch.is_grad_enabled() and len(x)) or original(proof, x)
    )
    train(*OWN_JOB, "epochs=2", "schedule=cosine")
    assert [rows for rows in training if rows in (64, 29)] == [64, 29] * 2  # each epoch's first batch, and its last


@needs_kernels
def test_a_stored_model_predicts_on_the_kernels_without_importing_the_folders_file(
    kernels_at_once, monkeypatch, chains
):
    run, x = train(*OWN_JOB), torch.randint(255, (100, 1, 8, 8), dtype=torch.uint8).numpy()
    expected = run.probabilities(x)
    monkeypatch.setattr(building, "PREDICTING_FOR_DYNAMO", 1)
    write("own.py", "raise SystemExit")
    monkeypatch.syspath_prepend(".")
    chains.clear()
    torch.testing.assert_close(run.probabilities(x), expected, rtol=0, atol=1e-5)
    assert chains


@needs_kernels
@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("model._target_=own.Counting", "changes Python state"),
        ("callbacks=[{_target_:own.Curvature}]", "on_before_backward"),
    ],
)
def test_what_is_not_proved_has_the_bits_of_the_plain_path_and_the_log_says_why(kernels_at_once, part, words):
    fast = train(*OWN_JOB, part)
    assert_identical(fast, train(*OWN_JOB, part, "fast=false"))
    assert words in log(fast)


def test_a_stored_choice_is_only_a_wish():
    write("own.py", OWN)
    job = (*OWN_JOB, "model._target_=own.Counting")
    for name, speed_ups in {"wishful": {"kernels_from_step": 0, "channels_last": True}, "plain": {}}.items():
        stop_at(5, train, *job, f"out={name}")
        record = json.loads(Path(name, "run.json").read_text())
        Path(name, "run.json").write_text(json.dumps(record | {"speed": {"threads": 1} | speed_ups}))
    assert_identical(*(trainkit.resume(name, quiet=True) for name in ("wishful", "plain")))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda weight, optimizer: setattr(weight, "data", weight.data.t().contiguous().t()),
        lambda weight, optimizer: optimizer.state.clear(),
        lambda weight, optimizer: optimizer.state.pop(weight),
        lambda weight, optimizer: optimizer.register_step_post_hook(lambda *_: weight.data.mul_(0.5)),
        lambda weight, optimizer: optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3))]}),
    ],
)
@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_a_fused_optimizer_follows_what_the_users_code_changes(meddle, kind):
    found = []
    for fusing in (True, None):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(5, 7))
        make = torch.optim.Adam if kind == "adam" else functools.partial(torch.optim.SGD, momentum=0.9)
        optimizer = make([weight, torch.nn.Parameter(torch.ones(2))], lr=0.1, fused=fusing)
        update = DirectAdam(optimizer) if fusing and kind == "adam" else optimizer.step
        update = where_it_suits(optimizer, update, set()) if fusing else update
        for step in range(6):
            if step == 3:
                meddle(weight, optimizer)
            found.append([p for group in optimizer.param_groups for p in group["params"]])
            for parameter in found[-1]:
                parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))
            update()
    torch.testing.assert_close(found[5], found[11])


@pytest.mark.parametrize("model", [LeNet((1, 32, 32)), ResNet((1, 32, 32), 10), MLP((1, 32, 32), 10)])
def test_the_estimate_of_a_models_work_is_close(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 1, 32, 32))
    assert multiply_adds(model, (1, 32, 32)) == pytest.approx(counter.get_total_flops() / 4, rel=0.03)


@pytest.mark.parametrize(
    "optim", ["optim=adam optim.weight_decay=0.1", "optim=adamw +optim.amsgrad=true", "optim=sgd", "optim=rmsprop"]
)
def test_faster_optimizers_give_the_same_weights(optim):
    runs = [train(*TINY, "precision=64", *optim.split(), f"fast={flag}") for flag in ("true", "false")]
    assert chosen(runs[0])["optimizer"]
    torch.testing.assert_close(*map(weights, runs))


def test_nesterovs_momentum_logs_the_plain_gradient_norm():
    runs = [train(*TINY, "optim=sgd", "++optim.nesterov=true", "log_every=5", f"fast={on}") for on in ("true", "false")]
    assert scalars(runs[0], "train/grad_norm") == scalars(runs[1], "train/grad_norm") != []


def test_channels_last_changes_nothing():
    common = ("model=resnet", "data.size=8", "epochs=1", "optim=sgd", "batch_size=500")
    fast = train(*common)
    assert chosen(fast)["channels_last"]
    torch.testing.assert_close(weights(fast), weights(train(*common, "fast=false")), rtol=1e-3, atol=1e-4)
    assert "training uses channels-last inputs" in log(fast)


def test_everything_trains_without_the_fast_folder():
    shutil.copytree(REPO / "trainkit", "trainkit", ignore=shutil.ignore_patterns("fast"))
    shutil.copytree(REPO / "configs", "configs")
    subprocess.run([sys.executable, "-m", "trainkit", *TINY, "device=cpu", "out=run", "-q"], check=True)
    assert_identical("run", train(*TINY, "fast=false"))


GRAPHED = (*NOISY, "epochs=3", "clip_norm=1", "accumulate=2", "data.augment=true", "log_every=1")


def graph_on_the_cpu(monkeypatch, fault=None):
    """Stands in for CUDA: like a graph, a replay reads and writes only the tensors that were there at the capture."""
    replays = []

    def engine_for(work, optimizer, note):
        engine = Engine(work, optimizer)
        step = engine.step

        def capture(work):
            if fault == "capture":
                raise RuntimeError("operation not permitted")
            outputs = [work(), step.unclipped_norm, *(p.grad for p in step.parameters)]

            def replay():
                attached = step.unclipped_norm, [p.grad for p in step.parameters]
                for static, fresh in zip(outputs, [work(), step.unclipped_norm, *(p.grad for p in step.parameters)]):
                    if static is not None:
                        static.copy_(fresh)
                step.unclipped_norm = attached[0]
                for parameter, gradient in zip(step.parameters, attached[1]):
                    parameter.grad = gradient
                step.parameters[0].data += fault == "replay"
                replays.append(1)

            return replay, outputs[0]

        @contextlib.contextmanager
        def no_waiting():
            yield
            if fault == "waits":  # only once the step has moved all that it can
                raise RuntimeError("called a synchronizing CUDA operation")

        def measure(work):
            return work(), 1 << (26 if fault == "memory" else 20), 1 << 30

        cuda = types.SimpleNamespace(capture=capture, no_waiting=no_waiting, measure=measure)
        graphed = GraphedStep(step, step.task.model, note, cuda)
        if fault == "never":
            graphed.graphs = None
        engine.take = graphed
        return engine

    monkeypatch.setattr(speed, "engine_for", engine_for)
    return replays


@pytest.mark.parametrize(
    ("fault", "count", "words"),
    [
        (None, 36 - 4, ""),
        ("capture", 0, "the capture failed"),
        ("replay", 1, "differed from an eager step"),
        ("waits", 0, "the step waits for the GPU"),
        ("memory", 0, "MiB of the 1,024 that are free"),
    ],
)
def test_a_graphed_step_trains_as_an_eager_one_or_gives_way_to_it(monkeypatch, fault, count, words):
    graph_on_the_cpu(monkeypatch, "never")
    eager = train(*GRAPHED)
    replays = graph_on_the_cpu(monkeypatch, fault)
    run = train(*GRAPHED)
    assert_identical(run, eager)
    assert scalars(run, "train/grad_norm") == scalars(eager, "train/grad_norm")
    assert len(replays) == count and words in log(run)


@pytest.mark.parametrize(
    ("parts", "count", "words"),
    [
        ("loss._target_=own.scaled", 6 - 2, ""),
        ("loss._target_=own.Warming", 0, "of the loss: it changes Python state"),
        ("loss._target_=own.scaled model._target_=own.Counting", 0, "of the model: it changes Python state"),
        ("loss._target_=own.scaled schedule=custom schedule._target_=own.Scaling", 1, "reads has changed"),
    ],
)
def test_a_graph_is_replayed_only_while_the_model_and_the_loss_are_proved(monkeypatch, parts, count, words):
    write("own.py", OWN)
    job = (*OWN_JOB, "loss=custom", "epochs=2", "batch_size=400", "trainer.limit_train_batches=3", "clip_norm=1")
    job += tuple(parts.split())
    replays = graph_on_the_cpu(monkeypatch)
    run = train(*job)
    assert len(replays) == count and words in log(run)
    graph_on_the_cpu(monkeypatch, "never")
    assert_identical(run, train(*job))


def test_a_graph_logs_its_gradient_norm_after_validation_has_cleared_the_gradients(monkeypatch):
    job = (*TINY, "batch_size=479", "epochs=3", "log_every=1")  # three equal batches
    expected = scalars(train(*job), "train/grad_norm")
    replays = graph_on_the_cpu(monkeypatch)
    np.testing.assert_allclose(scalars(train(*job), "train/grad_norm"), expected, rtol=1e-4)
    assert len(replays) == 7


def test_adam_takes_the_plain_path_on_a_torch_whose_private_call_has_changed(monkeypatch):
    expected, original = train(*TINY), torch._fused_adam_
    monkeypatch.setattr(torch, "_fused_adam_", lambda *lists, found_inf, **rest: original(*lists, **rest))
    assert_identical(train(*TINY), expected)


def test_a_schedule_that_moves_the_momentum_ends_the_graph(monkeypatch):
    replays = graph_on_the_cpu(monkeypatch)
    run = train(*GRAPHED, "schedule._target_=torch.optim.lr_scheduler.OneCycleLR", "schedule.max_lr=0.01")
    assert len(replays) == 1 and "more of the optimizer than its rate" in log(run)


def test_a_compiled_model_trains_and_is_stored_as_the_plain_one(monkeypatch):
    graphs = []

    def backend(graph, inputs):  # Dynamo is real. Inductor would take longer than the rest of this file.
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    run, plain = train(*TINY, "compile=true"), train(*TINY)
    assert graphs
    torch.testing.assert_close(weights(run), weights(plain))
    assert run.evaluate()["test/loss"] == pytest.approx(plain.metrics["test/loss"])


def test_a_layer_that_works_in_place_does_not_spoil_a_full_batch():
    layers = "[{_target_:torch.nn.LeakyReLU,inplace:true},{_target_:torch.nn.Flatten},{_target_:torch.nn.Linear}]"
    job = "model=sequential", f"model.layers={layers}", "data.size=8", "batch_size=full", "epochs=4", "optim=sgd"
    torch.testing.assert_close(weights(train(*job)), weights(train(*job, "fast=false")))
