"""Proves the speed-ups that were chosen, and puts them in place."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from trainkit.engines.eager import Engine
from trainkit.engines.fast import choices, paths
from trainkit.engines.fast.adam import DirectAdam
from trainkit.engines.fast.compiled.engine import Compiled
from trainkit.engines.fast.compiled.proved import ProvedSteps
from trainkit.engines.fast.cuda import Cuda
from trainkit.engines.fast.cuda_graph import GraphedStep
from trainkit.engines.fast.forward import CHANNELS_LAST, KERNELS, Fallback, FastForward
from trainkit.engines.fast.fusing import where_it_suits
from trainkit.engines.fast.known import is_known
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.proof import Proof
from trainkit.engines.fast.survey import multiply_adds
from trainkit.engines.work import Work
from trainkit.tasks import Task

# In multiply-adds. In large batches and with no gradients, the kernels save less than in training.
PREDICTING_FOR_A_COMPILE = 2 * choices.WORK_FOR_A_COMPILE
PREDICTING_FOR_DYNAMO = 50 * PREDICTING_FOR_A_COMPILE
Note = Callable[[str], None]


def engine_for(work: Work, optimizer: Optimizer, note: Note) -> Engine:
    """`work.speed` may come from a stored run, so nothing in it is trusted without its proof."""
    chosen, task, watch = work.speed, work.task, work.own_code or work.callbacks
    prover = Prover(work, note)
    engine = prover.compiled(optimizer) or Engine(work, optimizer)
    step, fused = engine.step, chosen.get("optimizer", {}).get("fused")
    graphed = chosen.get("cuda_graph") and task.device.type == "cuda"
    calm: set[bool] = set()
    if fused and not graphed and type(optimizer) in (Adam, AdamW):
        step.update = DirectAdam(optimizer)
    if fused and watch:
        step.update = where_it_suits(optimizer, step.update, calm)
    if task.device.type == "cpu" and (found := prover.paths(engine)):
        step.forward = paths.proved_forward(engine, found, prover.first_step, note, calm)
    if graphed:
        engine.take = GraphedStep(step, task.model, note, Cuda(task.device), watch)
    return engine


class Prover:
    """Captures the model as it was built, once for each mode, and only if the run will come as far as using that."""

    def __init__(self, work: Work, note: Note) -> None:
        self.work, self.note, chosen = work, note, work.speed
        self.wishes = [KERNELS] * ("kernels_from_step" in chosen) + [CHANNELS_LAST] * bool(chosen.get("channels_last"))
        self.first_step = chosen.get("kernels_from_step", chosen.get("channels_last_from_step", 0))
        self.rows, self.steps = math.ceil(work.batch_size / work.processes), work.epochs * len(work.batches.steps)
        self.proof: Proof | Unproved | None = None

    def compiled(self, optimizer: Optimizer) -> Compiled | None:
        work, first_step = self.work, self.work.speed.get("compiled_from_step", math.inf)
        if self.steps <= first_step or not choices.may_compile(work):
            return None
        try:
            proved = ProvedSteps(work, optimizer, self._training_proof([KERNELS]))
        except Unproved as reason:
            self.note(f"the step is not compiled, because {reason}")
            return None
        self.note(f"training uses the compiled engine from step {first_step}")
        if is_known(work.task.model):  # Dynamo's guards hold for one number of threads alone
            torch.set_num_threads(1)  # little is left to torch, whose threads would crawl beside another busy program
        return Compiled(work, optimizer, proved, self.note)

    def paths(self, engine: Engine) -> dict[bool, FastForward]:
        """By whether gradients are on."""
        work, task, found = self.work, self.work.task, dict[bool, FastForward]()
        if isinstance(engine, Compiled):
            # Validation follows the steps that are done, so a run that ends here never uses the kernels.
            self.wishes, self.first_step = [KERNELS], engine.first_step + 1
        if not self.wishes or self.steps < self.first_step:
            return {}
        # This hook is given the loss with its graph, and may take second derivatives. The kernels have none.
        if KERNELS in self.wishes and work.sees_loss:
            self.note("training runs the model's own Python, because a callback has on_before_backward")
            return {}

        def attempt(training: bool, make: Callable[[], FastForward]) -> None:
            try:
                found[training] = make()
                self.note(
                    f"{paths.NAMES[training]} uses {' and '.join(found[training].uses)} from step {self.first_step}"
                )
            except Unproved as reason:
                self.note(f"{paths.NAMES[training]} runs the model's own Python, because {reason}")

        if not isinstance(engine, Compiled):
            attempt(True, lambda: paths.fast_forward(task, self.wishes, self.rows, self._training_proof(self.wishes)))
        if work.validates or isinstance(engine, Compiled):  # with no validation split, it scores the training rows
            with paths.evaluating(task.model):
                attempt(False, functools.partial(paths.fast_forward, task, self.wishes, task.scoring_rows))
        if isinstance(engine, Compiled):
            for chain in found[False].chains if found else ():
                chain.threads = lambda: engine.pace.best
        return found

    def _training_proof(self, wishes: list[str]) -> Proof:
        if self.proof is None:
            try:
                self.proof = paths.prove(self.work.task, wishes, self.rows)
            except Unproved as reason:
                self.proof = reason
        if isinstance(self.proof, Unproved):
            raise self.proof
        return self.proof


def for_predicting(task: Task, rows: int) -> nn.Module:
    """The model, with the kernels in it if there are enough rows."""
    model = task.model
    if not choices.is_flat(task) or task.device.type != "cpu":
        return model
    work = rows * multiply_adds(model, task.description.inputs.shape)
    if work < (PREDICTING_FOR_A_COMPILE if is_known(model) else PREDICTING_FOR_DYNAMO):
        return model
    with suppress(Unproved), paths.evaluating(model):
        if KERNELS in choices.wishes_for(task, task.scoring_rows) or choices.may_be_a_chain(task):
            return Fallback(model, paths.fast_forward(task, [KERNELS], task.scoring_rows))
    return model
