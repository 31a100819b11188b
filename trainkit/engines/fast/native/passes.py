"""A chain's forward and backward passes as two programs, from tensors to tensors, for autograd to call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from trainkit.engines.fast.native import rows
from trainkit.engines.fast.native.chain import OF_A_CHAIN, Chain, Parameter, Writer
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.layers import Block
from trainkit.engines.fast.native.program import Team
from trainkit.engines.fast.native.values import INT, WORD, Index


@dataclass(frozen=True)
class Passes:
    chain: Chain

    # With no backward pass to come, `keep` is 0, and each thread reuses one block's room.
    ARGUMENTS = (*OF_A_CHAIN, "rows", "keep", "source", "result", "gradients")

    def forward(self, f: Function, team: Team) -> None:
        ins, outs = self.chain.layers[0].ins, self.chain.layers[-1].outs

        def run(at: Writer, block: Block) -> None:
            rows.read(f, team.array("source", f.real) + block.first * ins, block.rows, at["spare"], at["y", -1], ins)
            at.forward(block)
            rows.write(
                f, at.last("y"), at["spare"], team.array("result", f.real) + block.first * outs, block.rows, outs
            )

        self._each_block(f, team, run)

    def backward(self, f: Function, team: Team) -> None:
        ins, outs = self.chain.layers[0].ins, self.chain.layers[-1].outs

        def run(at: Writer, block: Block) -> None:
            dy, filled = at.last("dy"), f.counting(f.lanes) < block.rows.to(WORD)
            rows.read(f, team.array("source", f.real) + block.first * outs, block.rows, at["spare"], dy, outs)
            f.fill(dy, outs, lambda o: filled.where(dy[o], 0))
            at.backward(block)
            if self.chain.back_to < 0:
                dx = team.array("result", f.real) + block.first * ins
                rows.write(f, at["dy", -1], at["spare"], dx, block.rows, ins)

        def span(parameter: Parameter, number: Index) -> None:
            gradient, size = parameter.gradient, parameter.gradient.span(f.form)
            left = Writer(self.chain, f, team, f.index(0), f.index(0)).left(parameter, team.integer("rows"))
            out = team.array("gradients", INT).array(parameter.tensor, f.real) + number * size
            gradient.sum(f, left, number * size, (gradient.size - number * size).at_most(size), out)

        self._each_block(f, team, run)
        team.wait()
        for parameter in self.chain.parameters:
            team.share(parameter.gradient.spans(f.form), functools.partial(span, parameter))

    def _each_block(self, f: Function, team: Team, run: Callable[[Writer, Block], None]) -> None:
        count = team.integer("rows")

        def one(number: Index) -> None:
            at = Writer(self.chain, f, team, number, (team.integer("keep") > 0).where(number, team.number))
            run(at, Block(number * f.lanes, (count - number * f.lanes).at_most(f.lanes), f.index(0)))

        team.share(self.chain.blocks(count), one)
