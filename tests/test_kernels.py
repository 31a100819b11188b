"""The generated kernels, against torch."""

import copy
import ctypes
import itertools
import mmap
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trainkit.engines.fast import codegen, compiled, dense
from trainkit.engines.fast.codegen import Cpu, this_cpu
from trainkit.engines.fast.conv import ConvChain
from trainkit.models.mlp import TableEmbedding

HERE = this_cpu()
pytestmark = pytest.mark.skipif(HERE is None, reason="this CPU has no vector multiply-add")
CPUS = [HERE, replace(HERE, lanes=4, registers=32)] if HERE else []
if HERE and "+avx2" in HERE.features:
    CPUS.append(Cpu("haswell", "+avx2,+fma", 8, 16))  # what a machine without AVX-512 compiles


@st.composite
def cases(draw):
    """A chain of convolutions, and an input. Small whole numbers make every sum exact, and many ties."""
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    channels, sides = draw(st.integers(1, 5)), [draw(st.integers(4, 30)) for _ in range(2)]
    x = torch.randint(-2, 3, (draw(st.integers(1, 37)), channels, *sides), generator=random).float()
    convs = []
    for _ in range(draw(st.integers(1, 2))):
        padding = tuple(draw(st.integers(0, 3)) for _ in sides)
        kernel = tuple(draw(st.integers(1, min(7, side + 2 * pad - 1))) for side, pad in zip(sides, padding))
        convs.append(
            nn.Conv2d(channels, channels := draw(st.integers(1, 14)), kernel, padding=padding, bias=draw(st.booleans()))
        )
        for parameter in convs[-1].parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape, generator=random).float()
        sides = [(side + 2 * pad - size + 1) // 2 for side, pad, size in zip(sides, padding, kernel)]
        if min(sides) < 2:
            break
    return convs, x.requires_grad_(draw(st.booleans()))


def fuse(links, cpu, kind=ConvChain):
    chain = kind(cpu)
    chain.links += links
    return chain


def plain(convs, x):
    for layer in convs:
        x = F.max_pool2d(F.relu(layer(x)), 2)
    return x


def results(forward, convs, x):
    y = forward(x)
    dy = torch.randint(-1, 2, y.shape, generator=torch.Generator().manual_seed(0)).float()
    return y, *torch.autograd.grad(y, [*(p for layer in convs for p in layer.parameters()), *[x] * x.requires_grad], dy)


def fenced(side):
    """An allocator whose arrays touch a page that may not be accessed, and start out full of NaN."""
    libc = ctypes.CDLL(None)

    def allocate(*shape):
        size = 4 * torch.Size(shape).numel()
        inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for fence in (start, start + mmap.PAGESIZE + inner):
            assert libc.mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
        offset = mmap.PAGESIZE + (inner - size) * (side == "end")
        return torch.frombuffer(pages, dtype=torch.float32, count=size // 4, offset=offset).view(shape).fill_(torch.nan)

    return allocate


@given(cases(), st.sampled_from(CPUS), st.integers(1, 3))
def test_outputs_and_gradients_are_torchs_and_no_access_falls_outside_an_array(case, cpu, threads):
    convs, x = case
    expected = results(lambda x: plain(convs, x), convs, x)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for allocate in map(fenced, ("start", "end")):
            for tensor in (x, *(p for layer in convs for p in layer.parameters())):
                tensor.data = allocate(*tensor.shape).copy_(tensor.data)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(compiled, "allocate", allocate)
                chain = fuse(convs, cpu)
                y = chain(x)
                assert type(y.grad_fn).__name__ == "ChainFunctionBackward"
                y.register_hook(lambda dy, allocate=allocate: allocate(*dy.shape).copy_(dy))
                torch.testing.assert_close(results(lambda x, y=y: y, convs, x), expected, rtol=0, atol=0)
                with torch.no_grad():
                    assert torch.equal(chain(x), expected[0])
    finally:
        torch.set_num_threads(before)


@settings(max_examples=15)
@given(cases(), st.sampled_from([torch.nan, torch.inf, -torch.inf]), st.integers(0, 10**6))
def test_nan_and_infinity_go_where_torch_sends_them(case, value, place):
    convs, x = case
    x.data.view(-1)[place % x.numel()] = value
    doubles = [copy.deepcopy(layer).double() for layer in convs]  # torch's float32 shortcuts smear a NaN about
    expected = [tensor.float() for tensor in results(lambda x: plain(doubles, x.double()), doubles, x)]
    found = results(fuse(convs, HERE), convs, x)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    for ours, theirs in zip(found[1:], expected[1:]):
        # torch also forms 0 x infinity for the odd row and column that the pool drops, so it may have more NaNs.
        assert torch.equal(ours[~theirs.isnan()], theirs[~theirs.isnan()])


@st.composite
def stacks(draw):
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    widths = [*draw(st.lists(st.integers(16, 90), min_size=1, max_size=3)), draw(st.integers(1, 40))]
    links = []
    for ins, outs in itertools.pairwise(widths):
        linear, relu = nn.Linear(ins, outs, draw(st.booleans())), draw(st.booleans())
        links.append(dense.Link(linear, relu, relu * draw(st.sampled_from([0, 0.5]))))
        for parameter in linear.parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape, generator=random).float()
    x = torch.randint(-2, 3, (draw(st.integers(8, 50)), widths[0]), generator=random).float()
    x[0, 0] = draw(st.sampled_from([1, 1, torch.nan, torch.inf]))
    return links, x.requires_grad_(draw(st.booleans()))


@given(stacks(), st.sampled_from(CPUS), st.sampled_from(["start", "end"]))
def test_dense_kernels_are_torchs_and_stay_inside_their_arrays(case, cpu, side):
    (links, x), allocate = case, fenced(side)
    linears, chain = [link.linear for link in links], fuse(links, cpu, dense.DenseChain)
    for tensor in (x, *(p for linear in linears for p in linear.parameters())):
        tensor.data = allocate(*tensor.shape).copy_(tensor.data)
    torch.manual_seed(0)
    expected = results(chain.plain, linears, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "allocate", allocate)
        patch.setattr(dense, "LEAST_WORK", 0)
        torch.manual_seed(0)
        found = results(chain, linears, x)
        torch.manual_seed(0)
        with torch.no_grad():
            torch.testing.assert_close(chain(x), expected[0], rtol=0, atol=0, equal_nan=True)
    assert type(found[0].grad_fn).__name__ == "StackFunctionBackward"
    # A dropped NaN is still NaN, and so does not show that it was dropped. By then the loss is NaN too.
    lost = not x.isfinite().all() and any(link.dropout for link in links)
    torch.testing.assert_close(
        found[: 1 if lost else None], expected[: 1 if lost else None], rtol=0, atol=0, equal_nan=True
    )


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(8, 50), st.integers(1, 9), st.integers(0, 30), st.sampled_from(CPUS))
def test_a_tables_embedding_is_torchs_and_stays_inside_its_arrays(seed, rows, numbers, others, cpu):
    torch.manual_seed(seed)
    allocate = fenced("start" if seed % 2 else "end")
    embedding = TableEmbedding(numbers + others, torch.randn(numbers, 33).sort().values.tolist(), 15 + seed % 4)
    embedding.gate.data.normal_(std=0.05)
    layers, x = (
        [embedding, nn.Linear(embedding.out_features, 20), nn.Linear(20, 3)],
        torch.randn(rows, numbers + others),
    )
    x[0, 0] = [1, 1e4, -1e4, torch.nan][seed // 2 % 4]
    chain = fuse(map(dense.Link, layers[1:]), cpu, dense.DenseChain)
    chain.before.append(embedding)
    for tensor in (x, embedding.slope, embedding.shift, embedding.gate):
        tensor.data = allocate(*tensor.shape).copy_(tensor.data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "allocate", allocate)
        patch.setattr(dense, "LEAST_WORK", 0)
        found = results(chain, layers, x)
        with torch.no_grad():
            torch.testing.assert_close(chain(x), found[0], rtol=0, atol=0, equal_nan=True)
    assert type(found[0].grad_fn).__name__ == "StackFunctionBackward"
    torch.testing.assert_close(found, results(chain.plain, layers, x), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_the_number_of_threads_changes_no_bit():
    convs, x = [nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)], torch.randn(70, 1, 32, 32)
    before, found = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(fuse(convs, HERE), convs, x))
    torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close(found[0], results(lambda x: plain(convs, x), convs, x), rtol=1e-3, atol=1e-3)


def test_machine_code_is_cached_and_a_bad_cache_does_no_harm(monkeypatch):
    convs, x, compiles = [nn.Conv2d(1, 2, 3)], torch.randn(9, 1, 6, 6), []
    original = codegen.ir.Module
    monkeypatch.setattr(codegen.ir, "Module", lambda: compiles.append(1) or original())

    def compiles_after_a_fresh_start():
        compiled.compiled.cache_clear()
        torch.testing.assert_close(fuse(convs, HERE)(x), plain(convs, x))
        return len(compiles)

    monkeypatch.setenv("TRAINKIT_CACHE", "cache")
    assert (compiles_after_a_fresh_start(), compiles_after_a_fresh_start()) == (1, 1)
    (file,) = Path("cache/kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert compiles_after_a_fresh_start() == 2
    monkeypatch.setenv("TRAINKIT_CACHE", os.path.join(os.devnull, "nowhere"))
    assert compiles_after_a_fresh_start() == 3
