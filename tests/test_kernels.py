"""The generated layers under autograd, against torch; and the code generator's own parts."""

import copy
import os
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from chains import CPUS, HERE, Fences, convolutions, dense, needs_kernels
from torch import nn

from trainkit.engines.fast import patterns
from trainkit.engines.fast.native import layers, library, maths, program
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.program import Program
from trainkit.engines.fast.proof import Proof, runnable
from trainkit.models.table import TableEmbedding

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def any_chain_gains(monkeypatch):
    monkeypatch.setattr(patterns, "_gains", lambda *_: True)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def fused(model, x, cpu=HERE):
    proof = Proof(model, x)
    graph, chains = patterns.with_kernels(proof, cpu, len(x))
    assert len(chains) == 1 and sum(node.op.startswith("call") for node in graph.nodes) == 1
    return lambda x: runnable(graph)(*proof.inputs(x))


def results(forward, model, x):
    torch.manual_seed(0)
    y = forward(x)
    dy = torch.randint(-1, 2, y.shape).to(y)
    return y, *torch.autograd.grad(y, [*model.parameters(), *[x] * x.requires_grad], dy)


def exact_case(seed):
    """Small whole numbers make every sum exact, and many ties."""
    draw, shape = random.Random(seed), None
    torch.manual_seed(seed)
    if seed % 2:
        shape = draw.randint(1, 5), draw.randint(4, 24), draw.randint(4, 30)
        model = nn.Sequential(*convolutions(draw, shape, draw.randint(1, 2))[0])
    else:
        shape = (draw.randint(1, 150),)
        model = nn.Sequential(*dense(draw, shape[0], draw.randint(1, 40), [nn.ReLU]))
    for parameter in model.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    x = torch.randint(-2, 3, (draw.randint(1, 70), *shape)).to(draw.choice([torch.float32, torch.float64]))
    return model.to(x.dtype), x.requires_grad_(draw.random() < 0.5)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_torchs_and_no_access_falls_outside_an_array(seed):
    model, x = exact_case(seed)
    expected, chain = results(model, model, x), fused(model, x, CPUS[seed // 2 % len(CPUS)])
    for at_end in (False, True):
        torch.set_num_threads(1 + (seed + at_end) % 3)
        with pytest.MonkeyPatch.context() as patch:
            Fences(at_end).enclose(patch, model, {"source", "tensors"})
            torch.testing.assert_close(results(chain, model, x), expected, rtol=0, atol=0)
            torch.manual_seed(0)
            with torch.no_grad():
                assert torch.equal(chain(x), expected[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("seed", [0, 1, 6, 7])
def test_nan_and_infinity_go_where_torch_sends_them(seed, value):
    model, x = exact_case(seed)
    chain = fused(model, x)
    x.data.view(-1)[x.numel() // 3] = value
    doubled = copy.deepcopy(model).double()  # torch's float32 shortcuts smear a NaN about
    expected = [tensor.to(x.dtype) for tensor in results(lambda x: doubled(x.double()), doubled, x)]
    found = results(chain, model, x)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    for ours, theirs in zip(found[1:], expected[1:]):
        # torch also forms 0 x infinity for the odd row and column that the pool drops, so it may have more NaNs.
        assert torch.equal(ours[~theirs.isnan()], theirs[~theirs.isnan()])


@pytest.mark.parametrize("seed", range(4))
def test_a_tables_embedding_is_torchs_and_stays_inside_its_arrays(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    numbers, others = draw.randint(1, 9), draw.randint(0, 30)
    quantiles, seen = torch.randn(numbers, 33).sort().values.tolist(), [[5, 40] * 300] * (seed % 3)
    embedding = TableEmbedding(numbers + others + len(seen), quantiles, 15 + seed, 1 + seed, seen)
    for parameter in embedding.parameters():
        parameter.data.normal_(std=0.05)
    model = nn.Sequential(embedding, nn.Linear(embedding.out_features, 3), nn.LogSoftmax(1))
    rows = draw.randint(8, 50)
    x = torch.cat([torch.randn(rows, numbers + others), torch.randint(-50, 700 * seed + 1, (rows, len(seen)))], 1)
    chain = fused(model, x, CPUS[seed % len(CPUS)])
    x[0, 0] = [1, 1e3, -1e3, torch.nan][seed]
    Fences(seed % 2).enclose(monkeypatch, model, {"source"})
    torch.testing.assert_close(results(chain, model, x), results(model, model, x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", layers.ACTIVATIONS)
def test_each_activation_is_torchs(name):
    (kind,) = (kind for kind in nn.modules.activation.__all__ if kind.lower() == name)
    model, x = nn.Sequential(nn.Linear(3, 3), getattr(nn, kind)()).double(), 20 * torch.randn(40, 3).double()
    torch.testing.assert_close(results(fused(model, x), model, x), results(model, model, x), rtol=1e-12, atol=1e-13)


@dataclass(frozen=True)
class Mapped:
    name: str

    ARGUMENTS = ("x", "count")

    def run(self, f, team):
        x = team.array("x", f.real)
        f.along(team.integer("count"), lambda part: part.write(x, getattr(maths, self.name)(part.read(x))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid"])
def test_the_functions_are_right_to_the_last_few_bits(name, dtype):
    sizes = torch.logspace(-30, 30 if name == "log" else 1.9, 5001, dtype=torch.float64)
    x = torch.cat([sizes, 1 + sizes[:3000] if name == "log" else -sizes, torch.tensor([torch.nan])]).to(dtype)
    expected, run = getattr(torch, name)(x.double()), Program(Mapped(name), "run", Form(HERE, dtype))
    run.give(x=x, count=len(x))
    run(1)
    torch.testing.assert_close(x.double(), expected, rtol=3 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
    assert torch.tensor(1e-45) > 0  # denormal numbers count again


def test_the_number_of_threads_changes_no_bit():
    model = nn.Sequential(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 20))
    x, found = torch.randn(70, 1, 12, 12), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(fused(model, x), model, x))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close(found[0], results(model, model, x), rtol=1e-3, atol=1e-3)


def test_machine_code_is_cached_and_a_bad_cache_does_no_harm(monkeypatch):
    model, x, compiles = nn.Sequential(nn.Linear(3, 2)), torch.randn(9, 3), []
    original = library.ir.Module
    monkeypatch.setattr(library.ir, "Module", lambda: compiles.append(1) or original())

    def compiles_after_a_fresh_start():
        fresh = library.Library(HERE)
        for owner in (library, program):
            monkeypatch.setattr(owner, "library", lambda cpu: fresh)
        monkeypatch.setattr(program, "_compiled", getattr(program._compiled, "__wrapped__", program._compiled))
        compiles.clear()
        torch.testing.assert_close(fused(model, x)(x), model(x))
        return len(compiles)

    monkeypatch.setenv("TRAINKIT_CACHE", "cache")
    routines = compiles_after_a_fresh_start()
    files = sorted(Path("cache/kernels").iterdir())
    assert len(files) == routines > 1 and compiles_after_a_fresh_start() == 0
    for file in files:
        file.write_bytes(file.read_bytes()[:-40])
        assert 1 <= compiles_after_a_fresh_start() <= 3  # that routine, and those that call it
    monkeypatch.setenv("TRAINKIT_CACHE", os.path.join(os.devnull, "nowhere"))
    assert compiles_after_a_fresh_start() == routines
