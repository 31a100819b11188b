"""Random models, data, losses and optimizers: the compiled engine against the eager one."""

import copy
import functools
import itertools
import math
import os
import random

import numpy as np
import pytest
import torch
from chains import CPUS, Fences, convolutions, dense, needs_kernels
from torch import nn, optim

from trainkit.data import fields
from trainkit.data.augment import Augment
from trainkit.data.batches import Batches
from trainkit.data.dataset import Split
from trainkit.data.description import Description
from trainkit.engines import speed
from trainkit.engines.eager import Place
from trainkit.engines.fast.compiled import proved, stepper
from trainkit.engines.fast.compiled.engine import Compiled
from trainkit.engines.fast.compiled.pace import Pace
from trainkit.engines.work import Work
from trainkit.models.table import TableEmbedding
from trainkit.tasks import Task
from trainkit.tasks.task import Terms
from trainkit.training import schedules

pytestmark = needs_kernels
CASES = int(os.environ.get("RANDOM_CHAINS", 12))
# For each: the target's field, and the loss for so many outputs.
LOSSES = [
    (fields.Classes, lambda n: nn.CrossEntropyLoss()),
    (fields.Classes, lambda n: nn.CrossEntropyLoss(torch.rand(n) * (torch.arange(n) > 0), label_smoothing=0.2)),
    (fields.Classes, lambda n: nn.NLLLoss(torch.rand(n), ignore_index=1)),
    (fields.Classes, lambda n: nn.CrossEntropyLoss(torch.rand(n), reduction="sum")),
    (fields.Classes, lambda n: nn.BCEWithLogitsLoss()),
    (fields.Classes, lambda n: nn.MSELoss()),
    (fields.Labels, lambda n: nn.BCEWithLogitsLoss(torch.rand(n), pos_weight=3 * torch.rand(n))),
    (fields.Labels, lambda n: nn.BCELoss()),
    (fields.Quantity, lambda n: nn.MSELoss(reduction="sum")),
    (fields.Quantity, lambda n: nn.L1Loss()),
    (fields.Quantity, lambda n: nn.HuberLoss(delta=0.7)),
]
# A large eps keeps rounding from deciding the sign of a step.
OPTIMIZERS = [
    functools.partial(optim.Adam, lr=0.01, eps=1e-3),
    functools.partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    functools.partial(optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.3, amsgrad=True),
    functools.partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True),
    functools.partial(optim.Adam, lr=0.01, eps=1e-3, betas=(0.5, 0.9), weight_decay=0.1, maximize=True),
    functools.partial(optim.SGD, lr=0.01),
    functools.partial(optim.AdamW, lr=0.01, eps=1e-3),
]
SCHEDULES = [
    lambda optimizer, total: None,
    lambda optimizer, total: schedules.onecycle(optimizer, total),
    lambda optimizer, total: optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total + 3, cycle_momentum=optimizer.defaults.get("momentum") != 0
    ),
]


def inputs_of(kind, draw, count):
    """Raw rows, their field, and the first layers with their width."""
    if kind == "image":
        shape = [draw.randint(1, 3), draw.randint(5, 14), draw.randint(5, 20)]
        x = torch.randint(256, (count, *shape)).to(draw.choice([torch.uint8, torch.uint8, torch.float32]))
        field = fields.Image(shape, x.numpy().dtype.name, pad=draw.choice([0, 2]))
        field.fit(x.numpy(), np.arange(count))
        return x, field, *convolutions(draw, field.shape, draw.randint(0, 2))
    if kind == "table":
        numbers, levels = draw.randint(1, 20), draw.sample([2, 5, 9, 201, 700], draw.randint(0, 4))
        values = (3 * torch.randn(count, numbers)).masked_fill(torch.rand(count, numbers) < 0.1, torch.nan)
        x = torch.cat([values, *(torch.randint(-1, level + 1, (count, 1)) for level in levels)], 1).double()
        gaps = draw.sample(range(numbers), draw.randint(0, numbers))
        columns, hot = [{"levels": [""] * level} for level in levels], [min(level, 200) for level in levels]
        field = fields.Columns([x.shape[1]], "float64", [0.5] * numbers, [2.0] * numbers, columns, gaps, levels=hot)
        field = field.for_the_built_in_model(
            x.numpy().clip(max=[50] * numbers + [n - 1 for n in levels]), np.arange(count)
        )
        embedding = TableEmbedding(field.shape[0], field.edges, draw.randint(1, 6), draw.randint(1, 4), field.seen)
        return x, field, [embedding], embedding.out_features
    width, dtype = draw.randint(1, 130), draw.choice([torch.float32, torch.float64, torch.int16, torch.float16])
    x = (50 * torch.randn(count, width)).to(dtype)  # float16 has no piece, and is prepared in Python
    field = fields.Array([width], x.numpy().dtype.name)
    field.fit(x.numpy(), np.arange(count))
    return x, field, [], width


def make_work(seed, **changes):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch = draw.choice([1, 3, draw.randint(8, 40), draw.randint(8, 40), draw.randint(41, 200)])
    accumulate, kind = draw.choice([1, 1, 3]), ["image", "array", "table", "array"][seed % 4]
    count = batch * accumulate * 2 + draw.randint(1, batch)
    x, field, layers, width = inputs_of(kind, draw, count + 5)
    target, make_loss = LOSSES[seed % len(LOSSES)]
    outs = draw.choice([2, 2, 3, 20]) if target is fields.Classes else draw.choice([1, 2, 19])
    loss, names = make_loss(outs), list(map(str, range(outs)))
    one_score = target is fields.Classes and outs == 2 and not isinstance(loss, nn.MSELoss) and draw.random() < 0.5
    layers += dense(draw, width, 1 if one_score else outs)
    layers += [nn.Sigmoid()] * isinstance(loss, nn.BCELoss)
    layers += [nn.LogSoftmax(1)] * (isinstance(loss, nn.NLLLoss) and not one_score)
    if target is fields.Classes:
        y, target = torch.randint(outs, (len(x),)), target(["y"], names)
    elif target is fields.Labels:
        y, target = torch.randint(2, (len(x), outs)).float(), target(names)
    else:
        y, target = 5 + 3 * torch.randn(len(x), outs).double(), target(names, shape=[outs])
        target.fit(y.numpy(), np.arange(len(y)))
    model, precision = nn.Sequential(*layers), draw.choice(["32", "64"])
    if len(parameters := list(model.parameters())) > 1 and draw.random() < 0.3:
        draw.choice(parameters).requires_grad = False
    model.to(torch.float32 if precision == "32" else torch.float64)
    task = Task.BY_TARGET[type(target)](
        model, loss, Description("arrays", field, target), Terms(precision=precision, batch_size=batch)
    )
    augment = Augment(True, 2) if kind == "image" and draw.random() < 0.6 else Augment()
    split = Split(x, y, torch.randperm(len(x))[:count])
    batches = Batches(split, task.prepare, batch, seed, accumulate, augment, summed=task.summed, steps_per_chunk=2)
    options = {"clip_norm": draw.choice([None, 0.3]), "clip_value": draw.choice([None, None, 0.02])}
    options |= {"ema": draw.choice([None, 0.8]), "seed": seed, "epochs": 2, "speed": {"compiled_from_step": 0}}
    if task.summed:  # or it would diverge, and rounding with it
        options["clip_norm"] = 3
    return Work(task, OPTIMIZERS[seed % len(OPTIMIZERS)], batches, **options | changes)


def scrambled(word):
    word = np.asarray(word, np.uint64) & 0xFFFF_FFFF
    word = (word ^ word >> 16) * 0x85EBCA6B & 0xFFFF_FFFF
    word = (word ^ word >> 13) * 0xC2B2AE35 & 0xFFFF_FFFF
    return word ^ word >> 16


def use_the_same_masks(engine):
    """Gives an eager engine's dropouts the compiled one's generator."""
    golden, done = 0x9E3779B9, {}

    def drop(number, layer, x):
        first = done.get((number, engine.number), 0)
        done[number, engine.number] = first + len(x)
        key = scrambled(scrambled(scrambled(engine.work.seed) + engine.number) + number * golden)
        rows = scrambled(scrambled(np.arange(first, first + len(x))) ^ key)
        words = scrambled(rows[:, None] + np.arange(x[0].numel(), dtype=np.uint64) * golden)
        return x * torch.from_numpy(words >> 1 >= layer.p * 2**31).view(x.shape) / (1 - layer.p)

    layers = [layer for layer in engine.work.task.model if isinstance(layer, nn.Dropout) and layer.p]
    for number, layer in enumerate(layers, 1):
        layer.forward = functools.partial(drop, number, layer)


def history(work, most, prepare=lambda engine: None):
    """Each step's loss, every other's rate and gradient norm, and all the state at the end."""
    parameters = list(work.task.model.parameters())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.003, "weight_decay": 0}]
    optimizer, notes = work.make_optimizer([group for group in groups if group["params"]]), []
    engine = speed.engine_for(work, optimizer, notes.append)
    assert isinstance(engine, Compiled) == work.fast, notes
    steps = len(work.batches.steps)
    engine.schedule = SCHEDULES[work.seed % 5 % 3](optimizer, 2 * steps)
    engine.every = 2
    prepare(engine)
    losses, ends = [], []
    for epoch in range(work.epochs):
        stream = itertools.chain.from_iterable(chunk.steps for chunk in engine.chunks(epoch, 0))
        while (position := len(losses) - epoch * steps) < steps:
            at = Place(epoch, position, len(losses))
            done = engine.run(stream, min(most, steps - position), at, lambda: False)
            losses += done.losses.tolist()
            ends += [(at.step + after, float(rate), float(norm)) for after, rate, norm in done.points]
    assert not any("because" in note for note in notes)
    average = engine.average.values if engine.average else {}
    return losses, ends, work.task.model.state_dict(), optimizer.state_dict()["state"], average


@pytest.mark.parametrize("seed", range(CASES))
def test_steps_equal_eager_ones_on_any_threads_in_any_chunks_and_stay_inside_their_arrays(seed, monkeypatch):
    monkeypatch.setattr(proved, "this_cpu", lambda: CPUS[seed % len(CPUS)])
    monkeypatch.setattr(stepper, "WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(Pace, "most_steps", lambda pace: 100)
    expected, found = history(make_work(seed, fast=False), 1, use_the_same_masks), []
    for at_end, cores, most in [(False, 1, 1), (True, 3, 100)]:
        work, fences = make_work(seed, cores=cores), Fences(at_end)

        def prepare(engine, fences=fences):
            engine.stepper.join(engine.optimizer, engine.average, 0)
            for state in [*engine.optimizer.state.values(), getattr(engine.average, "values", {})]:
                state.update({name: fences.around(value) for name, value in state.items()})

        with pytest.MonkeyPatch.context() as patch:
            read_only = {"x", "y", "order", "draws", "edges", "settings", "constants", "of_loss"}
            fences.enclose(patch, nn.ModuleList([work.task.model, work.task.preprocess]), read_only)
            found.append(copy.deepcopy(history(work, most, prepare)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    tolerance = 1e-9 if work.task.dtype == torch.float64 else 2e-4
    torch.testing.assert_close(found[0], expected, rtol=tolerance, atol=tolerance / 10)


def test_the_masks_drop_their_share_and_are_unrelated():
    work = make_work(0, fast=False)
    work.task.model = nn.Sequential(nn.Dropout(0.25), nn.Dropout(0.25))
    engine = speed.engine_for(work, optim.SGD(work.task.learned.parameters()), print)
    use_the_same_masks(engine)
    masks = []
    for engine.number in range(3):
        masks += [layer(torch.ones(500, 400)).eq(0).double() for layer in work.task.model]
    masks += [masks[0].roll(1, 0), masks[0].roll(1, 1)]
    assert all(abs(mask.mean() - 0.25) < 0.004 for mask in masks)
    assert (torch.corrcoef(torch.stack(masks).flatten(1)) - torch.eye(8)).abs().max() < 4 / math.sqrt(200_000)
    for axis, count in enumerate([500, 400]):
        assert masks[0].mean(axis).std() == pytest.approx(math.sqrt(0.25 * 0.75 / count), rel=0.15)
