"""Joins the native steps to the tensors of a model, a loss and an optimizer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from trainkit.engines.average import Average
from trainkit.engines.fast.adam import has_hooks
from trainkit.engines.fast.compiled.feed import Feed
from trainkit.engines.fast.compiled.parts import loss_of, rule_of, second_class
from trainkit.engines.fast.native import program, steps
from trainkit.engines.fast.native.chain import Chain, form_for
from trainkit.engines.fast.native.cpu import Cpu, Form
from trainkit.engines.fast.native.layers import CountedDropout, Dropout, Layer
from trainkit.engines.fast.native.program import Program
from trainkit.engines.fast.native.spans import SLOTS
from trainkit.engines.fast.native.steps import Steps
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.proof import has_hook
from trainkit.engines.fast.survey import multiply_adds
from trainkit.engines.work import Work

WORK_FOR_A_THREAD = 200_000  # multiply-adds in a round's forward pass. With less, it is not worth a trial.
ROWS_LIKE_AN_UPDATE = 20  # the optimizer takes about as long as so many rows do
MOST_STEPS = 4096  # in a call
# A round has as many rows as keep a linear layer's inputs in a second-level cache, within these bounds.
ROUND_VALUES, SMALLEST_ROUND, LARGEST_ROUND = 1 << 16, 64, 256


class Stepper:
    """`arguments` are each layer's tensors, with a dropout's rate in their place. Making one may raise Unproved."""

    def __init__(
        self, work: Work, optimizer: Optimizer, cpu: Cpu, layers: Sequence[Layer], arguments: Sequence[Any]
    ) -> None:
        self.work, self.feed, task = work, Feed(work.task, work.batches), work.task
        counted = (CountedDropout(layer.ins) if type(layer) is Dropout else layer for layer in layers)
        layers = (*self.feed.layers, *counted, *second_class(task, layers[-1].outs))
        rows = max(work.batches.step_rows)
        widest = max(layer.ins for layer in layers if layer.gradients)
        round_ = min(max(ROUND_VALUES // widest // SMALLEST_ROUND, 1) * SMALLEST_ROUND, LARGEST_ROUND, rows)
        cost = multiply_adds(task.model, task.description.inputs.shape)
        worth = cost * (round_ + ROWS_LIKE_AN_UPDATE) // WORK_FOR_A_THREAD
        self.threads = max(min(worth, max(round_ // Form(cpu, task.dtype).lanes, 2), work.cores), 1)  # at most
        form = form_for(cpu, task.dtype, layers, round_, self.threads)
        chain = Chain(form, layers, 0)
        self.tensors = [*self.feed.tensors, *arguments]
        trained = [each.layer for each in chain.parameters if self.tensors[each.tensor].requires_grad]
        if not trained:
            raise Unproved("none of its layers is trained")
        chain = replace(chain, back_to=trained[0])
        chain = replace(chain, extra=steps.room(chain, self.feed.y))
        self.weights = [self.tensors[each.tensor] for each in chain.parameters]
        self.trained = {weight for weight in self.weights if weight.requires_grad}
        layers_memory = [each.untyped_storage().data_ptr() for each in arguments if isinstance(each, Tensor)]
        if len(set(layers_memory)) < len(layers_memory):
            raise Unproved("a layer is used twice, or shares its weights")
        rule, loss = rule_of(optimizer), loss_of(task, layers[-1].outs, self.feed.y)[0]
        count = len(rule.settings(optimizer.param_groups[0]))
        self.plan = Steps(chain, self.feed.x, self.feed.y, loss, rule, count, bool(work.ema))
        self.program = Program(self.plan, "train", form)

        areas = {area: chain.allocate(area, self.threads) for area in ("kept", "scratch")}
        areas["shared"] = chain.allocate("shared", chain.blocks(round_))
        self.losses, self.norms = (program.allocate((MOST_STEPS,), torch.float64) for _ in range(2))
        self.squares = program.allocate((self.plan.first_spans[-1],), torch.float64)
        self.gradients = [program.allocate((each.gradient.size,), task.dtype) for each in chain.parameters]
        bounds = (math.inf if bound is None else bound for bound in (work.clip_norm, work.clip_value))
        self.program.give(**areas, losses=self.losses, norms=self.norms, squares=self.squares)
        self.program.give(round=round_, summed=int(task.summed), shows=int(work.own_code))
        self.program.give(constants=np.array([*bounds, work.ema or 0], np.float64), seed=work.seed % 2**32)

    def join(self, optimizer: Optimizer, average: Average | None, number: int, drops: bool = True) -> None:
        """To the tensors as they are before step `number`. Raises Unproved if torch would treat them otherwise."""
        plan, task = self.plan, self.work.task
        loss, of_loss = loss_of(task, plan.loss.outs, plan.y)
        if (loss, rule_of(optimizer)) != (plan.loss, plan.rule) or has_hooks(optimizer):
            raise Unproved("the loss or the optimizer is not as it was")
        groups = {p: place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}
        tensors = [each for each in self.tensors if isinstance(each, Tensor)]
        weights, trained = self.weights, self.trained
        if {each for each in tensors if each.requires_grad} != trained:
            raise Unproved("what is trained has changed")
        if any(map(has_hook, weights)) or not trained <= groups.keys() or not all(t.is_contiguous() for t in tensors):
            raise Unproved("a parameter has a hook, another layout, or no optimizer")
        averages = {weight: average.values[name] for name, weight in average.live().items()} if average else {}
        table: list[Any] = [0] * (SLOTS * len(weights))
        for place, (weight, parameter) in enumerate(zip(weights, plan.chain.parameters)):
            if weight.requires_grad:
                state = optimizer.state[weight] if plan.rule.moments else {}
                moments, count = self._state(state, weight)
                row: list[Any] = [weight.numel(), parameter.gradient.span(plan.chain.form), plan.first_spans[place]]
                row += [groups[weight], number - count, state.get("step"), self.gradients[place], averages.get(weight)]
                table[place * SLOTS : place * SLOTS + len(row) + 1 + len(moments)] = *row, weight, *moments
        # `detach` holds on to the memory itself, whatever becomes of a parameter's `data`.
        given = [np.array([each * drops]) if type(each) is float else each.detach() for each in self.tensors]
        self.squares.zero_()
        self.program.give(tensors=given, parameters=table, of_loss=of_loss, groups=len(optimizer.param_groups))

    def _state(self, state: dict[str, Any], weight: Tensor) -> tuple[list[Tensor], int]:
        """The moments, made as torch makes them, and how many steps they have seen."""
        rule = self.plan.rule
        if any(state.get(name) is None for name in rule.moments):
            state.update({"step": torch.zeros(())} if rule.COUNTS else {})
            state.update({name: torch.zeros_like(weight) for name in rule.moments})
        moments, form = [state[name] for name in rule.moments], (weight.shape, weight.dtype, True)
        counts = not rule.COUNTS or state["step"].dtype == torch.float32
        if not counts or any((each.shape, each.dtype, each.is_contiguous()) != form for each in moments):
            raise Unproved("the optimizer's state has another layout")
        return moments, int(state["step"]) if rule.COUNTS else 0

    def show_gradients(self, last: int) -> None:
        """Those of the `last` step of the call, as the user's code would find them after an eager one."""
        bound = self.work.clip_norm
        scale = 1 if bound is None else min(bound / (float(self.norms[last]) + 1e-6), 1)
        for weight, gradient in zip(self.weights, self.gradients):
            if weight.requires_grad:
                weight.grad = gradient.view_as(weight) * scale

    def run(self, position: int, number: int, settings: np.ndarray, threads: int, every: int = 1) -> None:
        """Takes a step for each of `settings`, which are (steps, groups, the rule's).

        Each then has its place in `losses`; and in `norms`, if the steps taken so far are a multiple of `every`.
        """
        self.feed.at(self.program, position, len(settings))
        self.program.give(number=number, settings=settings, every=every)
        self.program(min(threads, self.threads))
