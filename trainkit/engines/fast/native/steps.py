"""A whole chunk of training steps as one program.

A step's rows, those of all its batches, go through in rounds that fit the cache. In each round the threads first share
out the blocks, from the raw rows to the backward pass, and then the spans of the gradients. Unless something needs a
whole gradient, each span is applied as soon as it is summed, and never leaves the cache.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainkit.engines.fast.native import maths, spans
from trainkit.engines.fast.native.chain import OF_A_CHAIN, Chain, Writer
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.gradients import add_lanes
from trainkit.engines.fast.native.inputs import Table
from trainkit.engines.fast.native.layers import Block
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.losses import Loss, Scored, Settings
from trainkit.engines.fast.native.optimizers import Rule
from trainkit.engines.fast.native.program import Team
from trainkit.engines.fast.native.spans import SLOTS, Slot, Span
from trainkit.engines.fast.native.values import DOUBLE, INT, TYPES, WORD, Index, Value

CLIP_NORM, CLIP_VALUE, DECAY = range(3)  # in `constants`. Infinity turns a clip off.


@dataclass(frozen=True)
class Steps:
    chain: Chain
    x: Table
    y: Table
    loss: Loss
    rule: Rule
    settings: int  # of the rule, for each group in each step
    averages: bool

    ARGUMENTS = (
        *OF_A_CHAIN,
        *("x", "y", "order", "draws", "ordered"),  # the data; the rows in their order, their draws, and how many
        *("edges", "position", "steps"),  # where each step's rows start in that order, and which steps to take
        *("number", "seed", "round"),  # the first step's number in the run; the rows in a round
        *("parameters", "settings", "groups", "constants", "of_loss", "summed"),
        "shows",  # whether the last step leaves its whole gradients behind
        *("squares", "losses", "norms", "every"),  # each span's part in a norm; results, and how often for the norm
    )

    @functools.cached_property
    def first_spans(self) -> list[int]:
        """Of each parameter, among all spans. The last is their number."""
        return [0, *itertools.accumulate(each.gradient.spans(self.chain.form) for each in self.chain.parameters)]

    def train(self, f: Function, team: Team) -> None:
        f.loop(team.integer("steps"), lambda index: Step(self, f, team, index).write())

        def count_steps(place: Index) -> None:
            slots, single = team.array("parameters", INT) + place * SLOTS, TYPES[torch.float32]
            with f.when(team.number.equals(0) & (slots[Slot.STEPS] > 0)):
                count = team.integer("number") + team.integer("steps") - slots[Slot.BEHIND]
                slots.array(Slot.STEPS, single)[0] = count.to(single)

        f.loop(len(self.chain.parameters), count_steps)


def room(chain: Chain, y: Table) -> int:
    """The scratch that a step needs beside its chain's: for a block's targets, or a span."""
    longest = max(parameter.gradient.span(chain.form) for parameter in chain.parameters)
    return max(y.size, math.ceil(longest / chain.form.lanes))


class Step:
    def __init__(self, plan: Steps, f: Function, team: Team, index: Index) -> None:
        self.plan, self.chain, self.f, self.team, self.index = plan, plan.chain, f, team, index
        self.number, self.constants = team.integer("number") + index, team.array("constants", DOUBLE)
        edges = team.array("edges", INT) + (team.integer("position") + index)
        self.start, self.rows = edges[0], edges[1] - edges[0]
        self.order = team.array("order", INT) + self.start
        self.settings = Settings(*(team.array("of_loss", INT).array(place, f.real) for place in range(4)))
        self.clips = self.constants[CLIP_NORM] < math.inf
        every = team.integer("every")
        self.is_reported = (self.number + 1).equals((self.number + 1) // every * every)
        self.is_shown = (team.integer("shows") > 0) & index.equals(team.integer("steps") - 1)
        self.first = Writer(self.chain, f, team, f.index(0), team.number)
        self.share: Value | None = None
        if plan.averages:  # as `Average` has it
            decay = self.constants[DECAY]
            self.share = ((1 - decay) / (1 - decay.intrinsic("pow", (self.number + 1).to(DOUBLE)))).to(f.real)

    def write(self) -> None:
        f, team, size = self.f, self.team, self.team.integer("round")
        over = self.plan.loss.over(f, self.settings, team.array("y", INT), self.order, self.rows)
        factor = (team.integer("summed") > 0).where(1, (over > 0).where(1 / over, 0))
        rounds, loss = (self.rows + size - 1) // size, f.local(f.real)

        def one_round(number: Index, total: Value) -> list[Value]:
            rows = (self.rows - number * size).at_most(size)
            team.share(self.chain.blocks(rows), functools.partial(self._block, number * size, rows, factor))
            team.wait()
            ahead = Ahead(self, number * size + rows, (self.rows - (number + 1) * size))
            self._each_span(functools.partial(self._sum, rows, number.equals(0), number.equals(rounds - 1), ahead))
            loss[0] = 0
            with f.when(team.number.equals(0)):
                add_lanes(f, self.first["loss"], f.index(self.first.sizes["shared"]), rows, f.index(1), loss)
            team.wait()
            return [total + loss[0].to(DOUBLE)]

        (total,) = f.loop(rounds, one_round, [factor.like(0)])
        with f.when(team.number.equals(0)):
            team.array("losses", DOUBLE)[self.index] = total * factor
        with f.when(self.clips | self.is_reported):
            squares = team.array("squares", DOUBLE)
            norm = maths.sqrt(f.sum(self.plan.first_spans[-1], lambda span: squares[span], factor.like(0)))
            with f.when(team.number.equals(0)):
                team.array("norms", DOUBLE)[self.index] = norm
            with f.when(self.clips):
                scale = (self.constants[CLIP_NORM] / (norm + 1e-6)).at_most(1).to(f.real)
                self._each_span(lambda span: spans.apply(f, self.plan.rule, span, scale, self.share))
                team.wait()

    def _block(self, start: Index, rows: Index, factor: Value, number: Index) -> None:
        f, team, plan = self.f, self.team, self.plan
        first, count = start + number * f.lanes, (rows - number * f.lanes).at_most(f.lanes)
        key = maths.scrambled(maths.scrambled(team.integer("seed").to(WORD)) + self.number.to(WORD))
        at, block = Writer(self.chain, f, team, number, team.number), Block(first, count, key.to(INT))
        draws, order = team.array("draws", INT) + (self.start + first) * 3, self.order + first
        for table, name, to in ((plan.x, "x", at["y", -1]), (plan.y, "y", at["extra"])):
            table.gather(f, team.array(name, INT), order, draws, count, at["spare"], to)
        at.forward(block)
        filled = f.counting(f.lanes) < count.to(WORD)
        scored = Scored(at.last("y"), at["extra"], at.last("dy"), at["loss"], filled.where(factor.to(f.real), 0))
        _score(plan.loss, f, scored, self.settings)
        at["loss"][0] = filled.where(at["loss"][0], 0)
        at.backward(block)

    def _each_span(self, body: Callable[[Span], None]) -> None:
        f, team, plan, factors = self.f, self.team, self.plan, self.f.local(self.f.real, self.plan.rule.FACTORS)

        def parameter(place: Index) -> None:
            slots = team.array("parameters", INT) + place * SLOTS
            size, most = slots[Slot.SIZE], slots[Slot.SPAN]

            def span(number: Index) -> None:
                first = number * most
                arrays = range(Slot.GRADIENT, Slot.WEIGHTS + 1 + len(plan.rule.moments))
                gradient, average, *state = (slots.array(slot, f.real) + first for slot in arrays)
                squares = team.array("squares", DOUBLE) + (slots[Slot.FIRST_SPAN] + number)
                body(Span(place, first, (size - first).at_most(most), gradient, (*state,), average, factors, squares))

            with f.when(size > 0):
                row = self.index * team.integer("groups") + slots[Slot.GROUP]
                settings = team.array("settings", DOUBLE) + row * plan.settings
                count = (self.number + 1 - slots[Slot.BEHIND]).to(DOUBLE)
                spans.prepare(f, plan.rule, tuple(settings[each] for each in range(plan.settings)), count, factors)
                team.share((size + most - 1) // most, span)

        f.loop(len(self.chain.parameters), parameter)

    def _sum(self, rows: Index, is_first: Value, is_last: Value, ahead: "Ahead", span: Span) -> None:
        f, passing, bound = self.f, self.first["extra"].scalars(), self.constants[CLIP_VALUE].to(self.f.real)
        span = span._replace(gradient=span.gradient.unless(is_first & is_last & ~(self.clips | self.is_shown), passing))
        ahead.fetch_some()
        for place, parameter in enumerate(self.chain.parameters):
            with f.when(span.place.equals(place)):
                left = self.first.left(parameter, rows)._replace(soon=span.state)
                parameter.gradient.sum(f, left, span.first, span.size, passing.unless(is_first, span.gradient))
        with f.when(~is_first):
            spans.add(f, passing, span.gradient, span.size)
        with f.when(is_last & (self.clips | (bound < math.inf) | self.is_reported)):
            spans.measure(f, span, bound)
        with f.when(is_last & ~self.clips):
            spans.apply(f, self.plan.rule, span, bound.like(1), self.share)


class Ahead:
    """A thread's rows of the next round, which lie anywhere in memory.

    They are fetched a few at a time while the gradients are summed. Asked for all at once, a CPU drops most.
    """

    def __init__(self, step: Step, start: Index, left: Index) -> None:
        f, team, self.step, self.next = step.f, step.team, step, step.f.local(INT)
        rows = (left > 0).where(left, step.rows).at_most(team.integer("round"))
        first, stop = (start + block * f.lanes for block in team.part(step.chain.blocks(rows)))
        self.next[0], self.stop = first, stop.at_most(team.integer("ordered") - step.start)
        self.some = rows // step.plan.first_spans[-1] + 2

    def fetch_some(self) -> None:
        step, first = self.step, self.next[0]
        count, self.next[0] = (self.stop - first).at_most(self.some), first + self.some
        for table, name in ((step.plan.x, "x"), (step.plan.y, "y")):
            table.fetch_early(step.f, step.team.array(name, INT), step.order + first, count)


@routine
def _score(loss: Loss, f: Function, at: Scored, settings: Settings) -> None:
    loss.score(f, at, settings)
