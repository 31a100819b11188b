"""Shows that the native steps compute what a run's eager steps do."""

import functools
import inspect
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from trainkit.data.batches import Batch
from trainkit.engines.average import Average
from trainkit.engines.fast.compiled.stepper import Stepper
from trainkit.engines.fast.links import Finder
from trainkit.engines.fast.native.cpu import this_cpu
from trainkit.engines.fast.operations import Unproved, dropped_share
from trainkit.engines.fast.proof import REORDERED, Proof, close, refusals, runnable, trial
from trainkit.engines.step import Step
from trainkit.engines.work import Work

FEW_ROWS = 21
TRIED = {"lr": 0.1, "eps": 1e-3}  # With a small eps, Adam makes a whole step of a gradient that is all rounding.


class ProvedSteps:
    """`proof` is of the model as it trains. Making one raises Unproved, and nothing else."""

    def __init__(self, work: Work, optimizer: Optimizer, proof: Proof) -> None:
        self.work, self.proof, (x,) = work, proof, proof.arguments
        with refusals():
            finder, cpu = Finder(proof), this_cpu()
            found = next((found for found in finder.chains() if found.is_the_whole_graph), None)
            if not cpu or not found or finder.inputs[found.source] is not x or x.dtype != work.task.dtype:
                raise Unproved(finder.why_not_one_chain())
            if any(type(node) is fx.Node and finder.inputs[node] is x for node in found.arguments):
                raise Unproved("it uses its input as a weight")
            arguments = [finder.inputs.get(each, each) for each in found.arguments]
            self.stepper = Stepper(work, optimizer, cpu, found.layers, arguments)
            self._check(optimizer, finder.graph)
        # The first step has the usual batches, and the last may have others. Guards read no values.
        ends = work.batches.steps[0], work.batches.steps[-1]
        self.batches = [[x.new_empty(rows, *x.shape[1:]) for rows in {b - a for a, b in step}] for step in ends]

    def holds(self) -> tuple[bool, bool]:
        """Whether the model is still the proved one: on an epoch's usual steps, and on its last."""
        usual, last = (all(map(self._holds_for, batches)) for batches in self.batches)
        if not usual and not last:
            raise Unproved("something that forward reads is not as it was at the start")
        return usual, last

    def _holds_for(self, x: Tensor) -> bool:
        inputs = self.proof.inputs(x)
        tensors = [value for value in inputs or () if isinstance(value, Tensor) and value is not x]
        return inputs is not None and all(map(operator.is_, tensors, self.proof.tensors))

    def _check(self, optimizer: Optimizer, graph: fx.Graph) -> None:
        """One step each way, on made-up weights and the first rows. Nothing is dropped, as their draws would differ."""
        work, stepper, batches, proof = self.work, self.stepper, self.work.batches, self.proof
        for node in [node for node in graph.nodes if dropped_share(node)]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        rows = min(FEW_ROWS, batches.step_rows[0])
        order, model = torch.arange(rows), runnable(graph)
        draws = batches.augment.draw(np.random.default_rng(0), rows) if batches.augment else None

        def eager(twin: Optimizer, average: Average | None) -> tuple[Any, float]:
            step = Step(work, twin)
            # Without torch's wrappers, which would run the user's hooks and import Dynamo.
            step.update = torch.no_grad()(functools.partial(inspect.unwrap(type(twin).step), twin))
            step.forward = lambda x: model(*(x if each is proof.arguments[0] else each for each in proof.examples))
            return step([Batch(*batches.prepared(order, draws), rows)]), float(step.gradient_norm())

        def native(twin: Optimizer, average: Average | None) -> tuple[Any, float]:
            stepper.join(twin, average, 0, drops=False)
            stepper.feed.start(stepper.program, stepper.feed.arranged(order, draws), np.array([0, rows]))
            settings = np.array([[stepper.plan.rule.settings(group) for group in twin.param_groups]], np.float64)
            stepper.run(0, 0, settings, 1)
            return stepper.losses[0], float(stepper.norms[0])

        results = []
        for take in (native, eager):
            with trial(proof.tensors, work.task.device):
                twin = work.make_optimizer([group | TRIED for group in optimizer.param_groups])
                before = [tensor.detach().clone() for tensor in proof.tensors]
                loss, norm = take(twin, Average(work.task.learned, work.ema) if work.ema else None)
                moves = [tensor.detach() - old for tensor, old in zip(proof.tensors, before)]
                moments = [twin.state[t].get(name) for name in stepper.plan.rule.moments[:1] for t in proof.tensors]
                results.append(([torch.tensor(float(loss))], [torch.tensor(norm)], moves, moments))
                twin.zero_grad()
        for found, wanted, tolerance in zip(*results, (REORDERED[0], *[REORDERED[1]] * 3)):
            if not close(found, wanted, tolerance):
                raise Unproved("a compiled step differed from an eager one")
