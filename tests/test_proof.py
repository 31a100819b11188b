"""Which models are proved, and that each trains as its own Python does, proved or not."""

import gc
import logging
import random
import textwrap
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from trainkit.engines.fast import dynamo, fused, patterns
from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS, FastForward
from trainkit.engines.fast.native.cpu import this_cpu
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.paths import evaluating
from trainkit.engines.fast.proof import Proof
from trainkit.models import MLP, SLNN, LeNet, ResNet

pytestmark = pytest.mark.skipif(this_cpu() is None, reason="this CPU has no vector multiply-add")
ROWS, SHAPE = 20, (2, 6, 6)
# Every body keeps to these few shapes, so that few kernels are compiled.
SOURCE = """
import itertools, os, random, threading
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SCALE, SEEN = 1.0, []

class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

class Helper:
    value = 1.0

class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.a, self.b = nn.Conv2d(2, 4, 3), nn.Linear(16, 16), Doubled(16, 16)
        self.norm, self.drop, self.lock = nn.BatchNorm1d(16), nn.Dropout(0.25), threading.Lock()
        self.helper, self.calls, self.array, self.count = Helper(), 0, np.zeros(1), itertools.count()
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, mask=None):
        h = F.max_pool2d(F.relu(self.conv(x)), 2).view(x.size(0), -1)
{}
        return h
"""
PROVED = [
    "h = F.relu(self.a(h))",
    "h = self.drop(self.a(h).relu_())",
    "h = F.dropout(torch.relu(self.a(h)), 0.5)",
    "h = self.b(h).tanh()",
    "h = F.linear(h, self.a.weight.t())",
    "h = self.norm(h)",
    "h = self.a(h.detach()) + h",
    "h = h if mask is None else h * mask",
    "h = h + torch.randn_like(h) if self.training else h * 2",
    "h = h * (2 if len(x) < 18 else 1)",
    "h = h * SCALE * self.helper.value / x.shape[0]",
    "skip = h\nh = self.a(h)\nh += skip",
    "self.steps.add_(1)\nh = h * self.steps.clone()",
    "h = h + (h @ h.T).unsqueeze(-1).tanh().flatten(1).mean(1, keepdim=True)",
    "h = h.view(-1, 4, 4).permute(2, 0, 1).contiguous().relu().permute(1, 2, 0).reshape(-1, 16)",
    "import math\nh = h * math.sqrt(2)",
]
REFUSED = {
    "with torch.no_grad():\n    g = self.a(h)\nh = h + g": "no_grad",
    "h = Reversed.apply(h)": "autograd.Function",
    "self.a.weight.data = self.a.weight.data * 0.9\nh = self.a(h)": ".data",
    "h = skip = self.a(h)\nh += 1\nh = h * skip.tanh()": "in place",
    "g = self.a(h)\ng.view(-1).mul_(2)\nh = g": "in place",
    "self.calls += 1\nh = h * (1 if self.calls < 3 else 2)": "Python state",
    "self.helper.value *= 0.5\nh = h * self.helper.value": "Python state",
    "SEEN.append(1)\nh = h * len(SEEN)": "Python state",
    "h = h * (1 + next(self.count))": "",
    "self.array += 1\nh = h * float(self.array[0])": "",
    "self.last = h\nh = h + 1": "",
    "h = h * random.random()": "",
    "h = h * np.random.rand()": "",
    "h = h + torch.rand(16, generator=self.generator)": "",
    "h = h if h[0, 0] > 0.5 else -h": "",
    "h = h / (1 + h.abs().max().item())": "",
    "print(end='')": "",
    "h = checkpoint(self.a, h, use_reentrant=False)": "checkpointing",
    "with torch.autocast('cpu'):\n    h = self.a(h).float()": "autocast",
    "h = h * (1.001 if torch.compiler.is_compiling() else 1)": "is_compiling",
    "h = h * float(os.environ.get('NET_SCALE', '2'))": "environ",
    "h = h + 0\nif h.requires_grad:\n    h.register_hook(lambda gradient: -gradient)": "",
}


@pytest.fixture(autouse=True)
def small_layers_get_kernels(monkeypatch):
    monkeypatch.setattr(patterns, "LEAST_WORK", 0)


def build(*lines):
    """A model in a module of its own, as each run imports the user's file afresh."""
    module = types.ModuleType("net")
    exec(SOURCE.format(textwrap.indent("\n".join(lines), " " * 8)), vars(module))
    torch.manual_seed(0)
    return module.Net()


def speed_up(model, shape=SHAPE):
    return FastForward(Proof(model, torch.rand(ROWS, *shape)), [KERNELS, CHANNELS_LAST], ROWS)


def history(model, fast, change=None, shape=SHAPE):
    """The outputs of a few steps and the weights after them, and which steps `fast` took."""
    outputs, taken = [], []
    for step, rows in enumerate([ROWS, ROWS, 17, ROWS]):
        torch.manual_seed(step), np.random.seed(step), random.seed(step)
        if change and step == 1:
            change(model)
        x = torch.randn(rows, *shape)
        output = fast and fast(x)
        taken.append(output is not None)
        outputs.append(model(x) if output is None else output)
        model.zero_grad()
        if outputs[-1].requires_grad:
            outputs[-1].sin().mean().backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.1 * parameter.grad
    return (outputs, model.state_dict()), taken


def trains_alike(make, change=None, shape=SHAPE, mode=lambda model: torch.enable_grad()):
    """Gives the steps that took the graph, or the reason why none did."""
    model, twin, fast, reason = make(), make(), None, None
    with mode(model), mode(twin):
        try:
            fast = speed_up(model, shape)
        except Unproved as error:
            reason = str(error)
        (found, taken), (wanted, _) = history(model, fast, change, shape), history(twin, None, change, shape)
    torch.testing.assert_close(found, wanted, **({"rtol": 1e-3, "atol": 1e-4} if fast else {"rtol": 0, "atol": 0}))
    return reason or taken


@pytest.mark.parametrize(("line", "words"), REFUSED.items())
def test_what_a_graph_would_lose_runs_as_written_and_the_attempt_leaves_no_trace(line, words):
    reason = trains_alike(lambda: build(line))
    assert isinstance(reason, str) and words in reason


def test_all_the_understood_ways_to_write_a_model_are_proved():
    assert trains_alike(lambda: build(*PROVED)) == [True, True, False, True]  # one line branches on the rows


@pytest.mark.parametrize("seed", range(12))
def test_generated_models_train_and_predict_as_their_own_python_does(seed):
    draw = random.Random(seed)
    lines = draw.choices(PROVED, k=draw.randint(1, 4))
    awkward = seed % 3 == 2
    if awkward:
        lines.insert(draw.randint(0, len(lines)), draw.choice(list(REFUSED)))
    modes = {"mode": evaluating} if seed % 4 == 3 else {}
    outcome = trains_alike(lambda: build(*lines), **modes)
    assert awkward or outcome[0] is True, (lines, outcome)


def scope(model):
    return type(model).forward.__globals__


def swap_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach() * 2)


# Each is given a model, one of its linear layers and its dropout.
CHANGES = {
    "rate": lambda model, layer, drop: setattr(drop, "p", 0.5),
    "mode": lambda model, layer, drop: drop.eval(),
    "frozen": lambda model, layer, drop: layer.requires_grad_(False),
    "hook": lambda model, layer, drop: layer.register_forward_hook(lambda *call: call[2] * 2),
    "gradient hook": lambda model, layer, drop: layer.weight.register_hook(lambda gradient: -gradient),
    "parameter": lambda model, layer, drop: swap_weight(layer),
    "layout": lambda model, layer, drop: setattr(layer.weight, "data", layer.weight.data.t().contiguous().t()),
    "no bias": lambda model, layer, drop: setattr(layer, "bias", None),
    "forward": lambda model, layer, drop: setattr(layer, "forward", torch.tanh),
    "pruned": lambda model, layer, drop: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrized": lambda model, layer, drop: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}
OWN_CHANGES = {
    "global": lambda model, layer, drop: scope(model).update(SCALE=2.0),
    "helper": lambda model, layer, drop: setattr(model.helper, "value", 2.0),
    "helper's class": lambda model, layer, drop: setattr(type(model.helper), "value", 2.0),
    "method": lambda model, layer, drop: setattr(type(model), "forward", lambda self, x: self.conv(x)),
    "layer": lambda model, layer, drop: setattr(model, "a", nn.Linear(16, 16)),
    "buffer": lambda model, layer, drop: setattr(model, "steps", torch.ones(())),
}


@pytest.mark.parametrize("name", CHANGES | OWN_CHANGES)
def test_a_change_to_the_users_model_is_followed(name):
    line = "h = self.drop(self.a(h).relu()) * SCALE * self.helper.value + self.steps"
    taken = trains_alike(lambda: build(line), lambda model: (CHANGES | OWN_CHANGES)[name](model, model.a, model.drop))
    assert taken[0] is True and taken[1] == (name in ("gradient hook", "parameter", "layer", "buffer"))


def layers(*modules):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(module() for module in modules))

    return make


@pytest.mark.parametrize("name", [*CHANGES, "appended"])
def test_a_change_to_a_built_in_model_is_followed(name):
    make = layers(lambda: nn.Linear(16, 16), nn.ReLU, lambda: nn.Dropout(0.25))
    change = CHANGES.get(name, lambda model, *_: model.append(nn.Tanh()))
    taken = trains_alike(make, lambda model: change(model, model[0], model[2]), (16,))
    assert taken[0] is True and taken[1] == (name in ("frozen", "gradient hook", "parameter"))


class Blocks(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        self.a, self.b, self.body = nn.Conv2d(2, 4, 3, **options), nn.Conv2d(4, 3, 3), body

    def forward(self, x):
        return self.body(self, x)


def block(after=nn.ReLU, pool=(2,), **options):
    return nn.Sequential(nn.Conv2d(2, 4, 3, **options), after(), nn.MaxPool2d(*pool))


def reused(net, x):
    y = net.a(x)
    return F.max_pool2d(y.relu(), 2) + y.mean()


@pytest.mark.parametrize(
    ("model", "chains"),
    [
        (Blocks(lambda n, x: F.max_pool2d(n.b(F.max_pool2d(F.relu(n.a(x)), 2)).relu(), (2, 2))), [2]),
        (Blocks(lambda n, x: torch.relu(F.max_pool2d(n.a(x), kernel_size=2, stride=2)), bias=False), [1]),
        (Blocks(reused), []),
        (block(lambda: nn.ReLU(inplace=True), padding="same"), [1]),
        (nn.Sequential(block(), nn.Dropout(), nn.Conv2d(4, 3, 3), nn.ReLU(), nn.MaxPool2d(2)), [3]),
        (nn.Sequential(block(), nn.ELU(), nn.Conv2d(4, 3, 3), nn.ReLU(), nn.MaxPool2d(2)), [1, 1]),
        (LeNet((2, 17, 19), 3), [7]),
        (MLP((2, 17, 19), 3, dropout=0.3), [7]),
        (SLNN((2, 17, 19), 3, hidden=100), [3]),
        (nn.Linear(19, 3), []),
        (block(stride=2), []),
        (block(groups=2), []),
        (block(dilation=2), []),
        (block(nn.Tanh), []),
        (block(pool=(3,)), []),
        (block(pool=(2, 1)), []),
        (block(pool=(2, 2, 0, 1, False, True)), []),
        (block().double(), [1]),
    ],
)
def test_blocks_are_found_by_pattern_and_all_else_is_left_alone(model, chains):
    proof = Proof(model, torch.rand(9, 2, 17, 19, dtype=next(model.parameters()).dtype))
    graph, found = patterns.with_kernels(proof, this_cpu(), 64)
    assert [len(chain.layers) for chain in found] == chains
    if chains:
        proof.check(graph, "the kernels")


@pytest.mark.parametrize(
    ("reshape", "joined"),
    [
        (lambda h: h.view(h.size(0), -1), True),
        (lambda h: h.reshape(-1, 16), True),
        (lambda h: h.view((h.shape[0], 16)), True),
        (lambda h: torch.flatten(h, 1), True),
        (lambda h: h.view(-1, 8).view(-1, 16), False),  # the rows are mixed in between
        (lambda h: h.transpose(1, 2).flatten(1), False),
    ],
)
def test_a_reshape_joins_a_chain_if_it_keeps_the_rows_apart(reshape, joined):
    model = Blocks(lambda n, x: n.head(reshape(F.max_pool2d(n.a(x).relu(), 2))))
    model.head = nn.Linear(16, 3)
    proof = Proof(model, torch.rand(ROWS, *SHAPE))
    graph, found = patterns.with_kernels(proof, this_cpu(), 64)
    assert len(found) == 2 - joined
    proof.check(graph, "the kernels")


def test_a_reshape_whose_rows_are_not_the_batch_is_left_as_it_is():
    assert trains_alike(lambda: build(*PROVED[-3:-1])) == [True] * 4


def test_built_in_models_are_proved_without_dynamo(monkeypatch):
    monkeypatch.setattr(dynamo, "trace", None)
    assert FastForward(Proof(ResNet(SHAPE, 3), torch.rand(4, *SHAPE)), [CHANNELS_LAST], 4).uses == [CHANNELS_LAST]
    Proof(MLP((4,), 3, quantiles=[[0.0, 1.0]] * 2), torch.rand(3, 4))
    Proof(nn.CrossEntropyLoss(torch.ones(3)), torch.rand(4, 3), torch.zeros(4, dtype=torch.long))


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (lambda: nn.Dropout(1e-6), "random numbers"),
        (lambda: nn.BatchNorm2d(4, momentum=None), "values in Python"),
        (lambda: nn.Conv2d(4, 8, 1, stride=2), "no layers"),  # or torch would write outside its arrays
        (lambda: nn.Dropout2d(0.5), None),
    ],
)
def test_channels_last_is_used_only_where_it_changes_nothing(last, words):
    outcome = trains_alike(layers(lambda: nn.Conv2d(2, 4, 3), last))
    assert words in outcome if words else outcome == [True] * 4


def test_permuted_images_keep_the_kernels_unless_a_dropout_would_fall_elsewhere():
    x = torch.rand(ROWS, 6, 6, 2).permute(0, 3, 1, 2)
    torch.testing.assert_close(speed_up(model := block())(x), model(x))
    assert speed_up(nn.Sequential(block(), nn.Dropout()))(x) is None


@pytest.mark.parametrize(("part", "words"), [("forward", "other outputs"), ("backward", "other gradients")])
def test_a_faulty_kernel_is_not_trusted(monkeypatch, part, words):
    original = fused.Fused.__call__

    def faulty(*arguments):
        y = original(*arguments)
        return y * 1.01 if part == "forward" else y.detach() * 2 - y

    monkeypatch.setattr(fused.Fused, "__call__", faulty)
    model = block()
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)  # which would hide both
    with pytest.raises(Unproved, match=words):
        speed_up(model)


def test_a_torch_without_the_private_settings_captures_nothing(monkeypatch):
    monkeypatch.setitem(dynamo.NEEDED, "a_setting_of_another_version", True)
    assert "lacks the setting" in trains_alike(build)


def test_a_proof_leaves_the_process_as_it_was_and_keeps_no_model_alive():
    def state():
        settings = [getattr(torch._dynamo.config, name) for name in dynamo.NEEDED]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return settings, generators, logging.root.manager.disable, torch._dynamo.symbolic_convert._import_module

    model, x = build("h = self.drop(self.norm(h))"), torch.rand(ROWS, *SHAPE)
    before = state()
    FastForward(Proof(model, x), [KERNELS], ROWS)
    assert state() == before and all(parameter.grad is None for parameter in model.parameters())
    alive = weakref.ref(model.conv.weight)
    del model
    gc.collect(), gc.collect()
    assert alive() is None
