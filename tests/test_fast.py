"""Which models get the speed-ups, and that they change no result."""

import copy
import functools
import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import NOISY, REPO, TINY, assert_identical, customers, scalars, train, weights, write
from torch import nn

from trainkit.fast import choices, compiled
from trainkit.fast.codegen import this_cpu
from trainkit.fast.compiled import Fused
from trainkit.fast.graphs import GraphedStep
from trainkit.fast.patterns import rewrite
from trainkit.models import MLP, SLNN, LeNet
from trainkit.training import speed

needs_kernels = pytest.mark.skipif(this_cpu() is None, reason="this CPU has no vector multiply-add")


class Net(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        self.a, self.b, self.body = nn.Conv2d(2, 4, 3, **options), nn.Conv2d(4, 3, 3), body
        self.relu, self.pool, self.calls = nn.ReLU(inplace=True), nn.MaxPool2d(2, 2), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        x = self.body(self, x)
        return x.view(x.size()[0], -1)


def block(net, x):
    return F.max_pool2d(F.relu(net.a(x)), 2)


def hooked():
    net = Net(block)
    net.a.register_forward_hook(lambda module, inputs, output: output * 2)
    return net


def counting(net, x):
    net.calls += 1
    return block(net, x) * net.calls


def reused(net, x):
    y = net.a(x)
    return net.pool(y.relu()) + y.mean()


@needs_kernels
@pytest.mark.parametrize(
    ("model", "chains"),
    [
        (Net(lambda n, x: F.max_pool2d(F.relu(n.b(block(n, x))), (2, 2))), [2]),
        (Net(lambda n, x: n.pool(n.relu(n.b(n.pool(n.relu(n.a(x)))))), padding="same"), [2]),
        (Net(lambda n, x: torch.relu(F.max_pool2d(n.a(x), kernel_size=2, stride=2)), bias=False), [1]),
        (Net(lambda n, x: n.pool(n.b(F.dropout(block(n, x), 0.5, n.training)).relu())), [1, 1]),
        (Net(lambda n, x: block(n, x) + n.seen.add_(1)), [1]),
        (nn.Sequential(nn.Conv2d(2, 5, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)), [1]),
        (LeNet((2, 17, 19), 3), [2, 3]),
        (MLP((2, 17, 19), 3, dropout=0.3), [3]),
        (SLNN((2, 17, 19), 3, hidden=100), [1, 1]),
        (MLP((2, 17, 19), 3, hidden=2), []),
        (Net(block, stride=2), []),
        (Net(block, groups=2), []),
        (Net(block, padding=1, padding_mode="reflect"), []),
        (Net(block).double(), []),
        (Net(lambda n, x: F.max_pool2d(F.relu(n.a(x)), 3)), []),
        (Net(lambda n, x: F.max_pool2d(F.relu(n.a(x)), 2, 1)), []),
        (Net(lambda n, x: F.max_pool2d(F.relu(n.a(x)), 2, ceil_mode=True)), []),
        (Net(lambda n, x: block(n, x) if x.sum() > 0 else -block(n, x)), []),
        (Net(lambda n, x: block(n, x) * random.random()), []),
        (Net(lambda n, x: block(n, x) + torch.rand(1)), []),
        (Net(counting), []),
        (Net(reused), []),
        (hooked(), []),
    ],
)
def test_blocks_are_found_by_pattern_and_all_else_is_left_alone(model, chains):
    original, x = copy.deepcopy(model), torch.randn(9, 2, 17, 19)
    fused = rewrite(model, this_cpu(), 64)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert ([len(m.links) for m in fused.modules() if isinstance(m, Fused)] if fused is not None else []) == chains
    for _ in range(2 * bool(chains)):
        outputs = []
        for forward in (fused, original):
            torch.manual_seed(0)
            outputs.append(forward(x))
            outputs[-1].sum().backward()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, original)), rtol=1e-4, atol=1e-3)


def chosen(run):
    return json.loads((run.path / "run.json").read_text())["speed"]


@needs_kernels
def test_lenet_on_the_kernels_is_the_plain_lenet(monkeypatch):
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    fast, plain = (train("epochs=1", "optim=sgd", f"fast={flag}") for flag in ("true", "false"))
    assert (chosen(fast)["kernels_from_step"], list(chosen(plain))) == (0, ["threads"])
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-3, atol=1e-5)
    assert not torch.equal(weights(fast)["conv1.weight"], weights(plain)["conv1.weight"])
    assert type(fast.model) is LeNet


@needs_kernels
def test_a_table_trains_and_predicts_on_the_kernels_as_it_does_without(monkeypatch):
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    monkeypatch.setattr(choices, "PREDICTING_FOR_A_COMPILE", 1)
    customers().to_csv("t.csv", index=False)
    job = "data=table", "data.path=t.csv", "data.target=churn", "epochs=2", "optim=sgd"
    fast, plain = (train(*job, f"fast={flag}") for flag in ("true", "false"))
    torch.testing.assert_close(weights(fast), weights(plain), rtol=1e-3, atol=1e-5)
    chains, original = [], compiled.compiled
    monkeypatch.setattr(compiled, "compiled", lambda chain, cpu: chains.append(chain) or original(chain, cpu))
    torch.testing.assert_close(fast.probabilities("t.csv"), plain.probabilities("t.csv"), rtol=0, atol=1e-4)
    assert [bool(chain.embedding) for chain in chains] == [True]


@needs_kernels
def test_a_short_run_compiles_nothing(monkeypatch):
    monkeypatch.setattr(compiled, "compiled", None)
    run = train("epochs=1")
    assert chosen(run)["kernels_from_step"] > run.metrics["step"]


@needs_kernels
def test_the_kernels_follow_what_a_callback_changes(monkeypatch):
    monkeypatch.setattr(choices, "WORK_FOR_A_COMPILE", 1)
    write(
        "meddle.py",
        """
        import pytorch_lightning as pl

        class Hook(pl.Callback):
            def on_train_batch_end(self, trainer, module, *rest):
                if trainer.global_step == 5:
                    module.model.conv1.register_forward_hook(lambda layer, inputs, output: output * 0.5)
        """,
    )
    runs = [
        train("epochs=1", "optim=sgd", "callbacks=[{_target_:meddle.Hook}]", f"fast={flag}")
        for flag in ("true", "false")
    ]
    torch.testing.assert_close(*map(weights, runs), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "optim", ["optim=adam optim.weight_decay=0.1", "optim=adamw +optim.amsgrad=true", "optim=sgd", "optim=rmsprop"]
)
def test_faster_optimizers_give_the_same_weights(optim):
    runs = [train(*TINY, "precision=64", *optim.split(), f"fast={flag}") for flag in ("true", "false")]
    assert chosen(runs[0])["optimizer"]
    torch.testing.assert_close(*map(weights, runs))


def test_channels_last_is_used_only_where_it_changes_nothing():
    common = ("model=resnet", "data.size=8", "epochs=1", "optim=sgd", "batch_size=500")
    fast = train(*common)
    assert chosen(fast)["channels_last"]
    torch.testing.assert_close(weights(fast), weights(train(*common, "fast=false")), rtol=1e-3, atol=1e-4)
    for model in (Net(lambda n, x: n.a(x)), nn.Sequential(nn.Conv2d(2, 4, 3), nn.Dropout())):
        assert not choices.agrees(model, choices.channels_last(model), torch.randn(3, 2, 8, 8))


def test_everything_trains_without_the_fast_folder():
    shutil.copytree(REPO / "trainkit", "trainkit", ignore=shutil.ignore_patterns("fast"))
    shutil.copytree(REPO / "configs", "configs")
    subprocess.run([sys.executable, "-m", "trainkit", *TINY, "device=cpu", "out=run", "-q"], check=True)
    assert_identical("run", train(*TINY, "fast=false"))


GRAPHED = (*NOISY, "epochs=3", "clip_norm=1", "accumulate=2", "data.augment=true", "log_every=1")


def graph_on_the_cpu(monkeypatch, fault=None):
    """Stands in for CUDA: like a graph, a replay reads and writes only the tensors that were there at the capture."""
    replays = []

    def speed_up(setup, state, note):
        step = state.step

        def capture(work):
            if fault == "capture":
                raise RuntimeError("operation not permitted")
            outputs = [work(), step.unclipped_norm, *(p.grad for p in step.parameters)]

            def replay():
                attached = step.unclipped_norm, [p.grad for p in step.parameters]
                for static, fresh in zip(outputs, [work(), step.unclipped_norm, *(p.grad for p in step.parameters)]):
                    static.copy_(fresh)
                step.unclipped_norm = attached[0]
                for parameter, gradient in zip(step.parameters, attached[1]):
                    parameter.grad = gradient
                step.parameters[0].data += fault == "replay"
                replays.append(1)

            return replay, outputs[0]

        graphed = GraphedStep(step, setup.model, note, capture)
        if fault == "never":
            graphed.graphs = None
        return graphed

    monkeypatch.setattr(speed, "speed_up", speed_up)
    return replays


@pytest.mark.parametrize(
    ("fault", "count", "words"),
    [(None, 36 - 4, ""), ("capture", 0, "the capture failed"), ("replay", 1, "differed from an eager step")],
)
def test_a_graphed_step_trains_as_an_eager_one_or_gives_way_to_it(monkeypatch, fault, count, words):
    graph_on_the_cpu(monkeypatch, "never")
    eager = train(*GRAPHED)
    replays = graph_on_the_cpu(monkeypatch, fault)
    run = train(*GRAPHED)
    assert_identical(run, eager)
    assert scalars(run, "train/grad_norm") == scalars(eager, "train/grad_norm")
    assert len(replays) == count and words in (run.path / "train.log").read_text()


def test_a_schedule_that_moves_the_momentum_ends_the_graph(monkeypatch):
    replays = graph_on_the_cpu(monkeypatch)
    run = train(*GRAPHED, "schedule._target_=torch.optim.lr_scheduler.OneCycleLR", "schedule.max_lr=0.01")
    assert len(replays) == 1 and "more of the optimizer than its rate" in (run.path / "train.log").read_text()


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
