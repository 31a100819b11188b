"""A table's embedding. In torch it costs as much as the linear layers after it do."""

from dataclasses import dataclass

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.gradients import Gradient, OfSamples
from trainkit.engines.fast.native.layers import Layer, Room, Site
from trainkit.engines.fast.native.values import Index


@dataclass(frozen=True)
class Embedding(Layer):
    """Its tensors are the slopes, the shifts and the gates. It keeps the steps ungated, and has no dx."""

    numbers: int  # the first of the inputs
    steps: int
    gate_speed: float

    TENSORS = 3

    @property
    def outs(self) -> int:
        return self.ins + self.numbers * self.steps

    @property
    def gradients(self) -> dict[int, Gradient]:
        return {2: OfSamples(self.ins)}

    def room(self, form: Form) -> Room:
        return Room(kept=self.numbers * self.steps, shared=self.ins)

    def forward(self, f: Function, at: Site) -> None:
        slope, shift, gate = at.tensors

        def step(number: Index, index: Index) -> None:
            place = number * self.steps + index
            at.kept[place] = value = maths.tanh(at.x[number] * slope[place] + shift[place])
            at.y[place + self.ins] = value * (gate[number] * self.gate_speed)

        f.fill(at.y, self.ins, lambda i: at.x[i] * (gate[i] * self.gate_speed))
        f.loops([self.numbers, self.steps], step)

    def backward(self, f: Function, at: Site) -> None:
        def add_steps(number: Index) -> None:
            dy, steps = at.dy + (number * self.steps + self.ins), at.kept + number * self.steps
            at.shared[number] += f.sum(self.steps, lambda i: dy[i] * steps[i], f.zero) * self.gate_speed

        f.fill(at.shared, self.ins, lambda i: at.dy[i] * at.x[i] * self.gate_speed)
        f.loop(self.numbers, add_steps)
