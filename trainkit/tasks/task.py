"""A model with its preprocessing and its loss: raw rows in; a loss, scores or answers out."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trainkit import devices
from trainkit.data.batches import Batch, Scoring
from trainkit.data.dataset import Pair, Split
from trainkit.data.description import PROBABILITIES, SCORES, UNKNOWN, Description
from trainkit.data.fields import Target
from trainkit.data.nested import leaves, moved
from trainkit.errors import Mistake
from trainkit.tasks.findings import Findings
from trainkit.tasks.outputs import Forward, broadcasts, called, ends_in_sigmoid
from trainkit.tasks.ranking import USUAL, Ranking, Score
from trainkit.tasks.tally import Tally, is_binary

DISTANCES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
PER_CLASS = (nn.BCEWithLogitsLoss, nn.BCELoss)
OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
MOST_SCORED = 1024  # rows at once


class Loss(NamedTuple):
    value: Tensor  # a mean over the batch's rows, or over `weight` things. If that is 0, it is their sum.
    weight: Tensor | None = None
    parts: Mapping[str, Tensor] = {}  # more such means, to report


@dataclass(frozen=True)
class Terms:
    """How a task computes."""

    loss_name: str = "loss"
    precision: str = "32"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    batch_size: int = 1  # the training batch, which is known to fit in memory
    own_model: bool = False
    own_code: bool = False  # whether any part is the user's, and so may draw on any random generator
    scale_target: bool | str = "auto"
    metrics: Mapping[str, Any] = field(default_factory=dict)  # the user's
    threshold: float | str = USUAL  # or the score that it maximises


class Task(nn.Module):
    """Its `forward` is what an export computes. A subclass names the field that it is for."""

    BY_TARGET: ClassVar[dict[type, type["Task"]]] = {}
    DEFAULT_LOSS: ClassVar[str]  # an option in configs/loss
    COMPARABLE: ClassVar[str | None] = "log_loss"  # what ranks runs whose losses differ
    ERROR: ClassVar[str] = "log loss"  # what `overall` gives
    FLAT: ClassVar[bool] = True  # whether the output is (rows, width), as the speed-ups need
    IN_ROWS: ClassVar[bool] = True  # whether the reported train/loss weighs each step by its rows
    may_weigh_nothing = False  # whether a batch's weight may be 0 while its sum is not, as with label smoothing
    takes_threshold = False

    def __init_subclass__(cls, target: type[Target] | None = None) -> None:
        if target:
            Task.BY_TARGET[target] = cls

    def __init__(self, model: nn.Module, criterion: Any, description: Description, terms: Terms) -> None:
        super().__init__()
        self.description, self.terms, self.device = description, terms, terms.device
        self.target: Any = description.target
        self.dtype, self.low = devices.weight_dtype(terms.precision), devices.autocast_dtype(terms.precision)
        self.model, self.criterion = model.to(self.device), criterion
        if isinstance(criterion, nn.Module):
            criterion.to(self.device, self.dtype)
        # MPS has no float64, so its batches are prepared on the CPU.
        self.home = torch.device("cpu") if self.device.type == "mps" else self.device
        self.preprocess = description.inputs.module(self.dtype).to(self.home)
        self.summed = getattr(criterion, "reduction", "mean") == "sum"
        self.own_loss = not isinstance(criterion, DISTANCES + PER_CLASS + OVER_CLASSES)
        self.gives_probabilities = description.output == PROBABILITIES or isinstance(criterion, nn.BCELoss)
        # All that has weights to train and to store.
        has_weights = isinstance(criterion, nn.Module) and bool(list(criterion.parameters()))
        self.learned = nn.ModuleDict({"model": model} | ({"loss": criterion} if has_weights else {}))
        self.fixed_modules = [] if terms.own_code else list(self.learned.modules())
        self.reshapes: bool | None = None
        self.settle()
        self.threshold = USUAL
        self.set_threshold(terms.threshold)

    # What a subclass says.

    def settle(self) -> None:
        """The rest of __init__. Raises Mistake for a loss that does not suit."""

    @classmethod
    def fitted(
        cls, description: Description, output: Any, y: Tensor, model: nn.Module, own_loss: bool
    ) -> Description | None:
        """`description` as a first batch through a user's model shows it to be. None if `output` does not fit `y`."""
        fits = isinstance(output, Tensor) and output.numel() == len(y) * description.target.width
        return description if fits else None

    @classmethod
    def better_loss(cls, description: Description) -> str | None:
        """Than DEFAULT_LOSS, once the model's output has been seen."""
        return "torch.nn.BCELoss" if description.output == PROBABILITIES and description.class_axis is None else None

    def encode(self, y: Tensor) -> Tensor:
        """Targets as they go to the device."""
        return y

    def shaped(self, output: Tensor, rows: int) -> Tensor:
        """The model's output in the one form that `answer` takes."""
        width = self.target.width
        if output.shape == (rows, width):
            return output
        if output.shape[:1] == (rows,) and [n for n in output.shape[1:] if n > 1] == [
            n for n in self.row_shape if n > 1
        ]:
            return output.reshape(rows, width)
        if output.numel() == width and rows == 1:  # after a model's squeeze()
            return output.reshape(1, width)
        raise self.misfit(output, rows, "the target's shape", "classification")

    @property
    def row_shape(self) -> list[int]:
        return [self.target.width]

    def arguments(self, output: Tensor, y: Tensor) -> Pair:
        """What the criterion is called with."""
        return self.shaped(output, len(y)).to(self.dtype), y

    def measure(self, output: Tensor, y: Tensor) -> Loss:
        return Loss(self.criterion(*self.arguments(output, y)))

    def answer(self, output: Tensor) -> Tensor:
        """`shaped` outputs as probabilities, or as values in the target's own units."""
        raise NotImplementedError

    def exact_answer(self, output: Tensor, rows: int) -> Tensor:
        """From the model's output as it is, for an ensemble to average."""
        return self.answer(self.shaped(output, rows).to(torch.promote_types(output.dtype, torch.float32)))

    def output_for(self, answers: Tensor, like: Tensor) -> Tensor:
        """What a model whose outputs are `like` that would have to give, for these answers."""
        raise NotImplementedError

    def pooled(self, answers: Tensor, like: Tensor) -> Tensor:
        """What an ensemble gives to the user's own code."""
        return self.output_for(answers, like)

    def metric_names(self) -> list[str]:
        raise NotImplementedError

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        """Adds a batch of `shaped` outputs, and targets as the split holds them."""

    def scores(self, tally: Tally) -> dict[str, float]:
        """Those that are not plain means."""
        return {}

    def for_metrics(self, output: Tensor, y: Tensor) -> Pair:
        """What the user's own metrics get."""
        return output, y.to(output.device)

    def for_binary_metrics(self, output: Tensor, y: Tensor) -> Pair:
        """torchmetrics' Binary… classes take one number for each target."""
        return self.for_metrics(output, y)

    def usual_monitor(self, train: Split, weighted: bool) -> str:
        return "loss"

    def treatment(self) -> list[str]:
        """What is done to the targets or the output unasked, for the header."""
        return []

    def figures(self, split: Split, forward: Forward | None = None) -> dict[str, Any]:
        """By name: a matplotlib Figure, or text."""
        return {}

    def errors(self, answers: Tensor, y: Tensor) -> Tensor:
        """Each row's, whatever the run's loss is."""
        raise NotImplementedError

    def overall(self, errors: Tensor) -> float:
        return float(errors.mean())

    def findings(self, split: Split, forward: Forward) -> Findings:
        raise Mistake("explain needs one answer for each row: a class, labels or values. Use evaluate.")

    def tolerance(self, answers: Tensor) -> Tensor:
        """The size against which an export's error is judged."""
        return 1 + answers.abs()

    # What all share.

    @staticmethod
    def described(description: Description, output: Any, y: Tensor, model: nn.Module, own_loss: bool) -> Description:
        """A loss of the user's own may take any output, such as an embedding."""
        found = Task.BY_TARGET[type(description.target)].fitted(description, output, y, model, own_loss)
        if found is None:
            one_number = isinstance(output, Tensor) and output.numel() == len(y)  # more likely a mistaken task
            return replace(description, output=UNKNOWN if own_loss and not one_number else SCORES)
        return replace(found, output=PROBABILITIES if ends_in_sigmoid(output) else SCORES)

    def reported(self) -> list[str]:
        """The names of its scores, and of the user's."""
        return [*self.metric_names(), *self.terms.metrics]

    def trained(self) -> dict[str, nn.Parameter]:
        """The model's parameters and those of the loss. A tied one is there under each of its names."""
        named = self.learned.named_parameters(remove_duplicate=False)
        return {name.removeprefix("model."): parameter for name, parameter in named}

    @property
    def of_loss(self) -> nn.Module:
        """The loss if it has parameters, else an empty module."""
        return self.learned["loss"] if "loss" in self.learned else nn.Module()

    def load(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["state_dict"])
        self.of_loss.load_state_dict(checkpoint.get("loss", {}))
        if self.tuned_for:
            self.threshold = checkpoint.get("metrics", {}).get("val/threshold", USUAL)

    def set_threshold(self, threshold: float | str) -> None:
        if threshold != USUAL and not self.takes_threshold:
            raise Mistake(f"threshold={threshold} needs two classes, or labels, and a built-in task. Remove it.")
        self.tuned_for = threshold if isinstance(threshold, str) else None
        self.threshold = self.threshold if isinstance(threshold, str) else threshold

    def at_threshold(self, tally: Tally, ranking: Ranking, scores: Mapping[str, Score]) -> dict[str, float]:
        """At the run's; or at the best one for these rows, which is then reported with them."""
        threshold = ranking.best(scores[self.tuned_for or ""]) if tally.tunes else self.threshold
        found = {name: float(score(threshold)) for name, score in scores.items()}
        return found | ({"threshold": threshold} if tally.tunes else {})

    def decide(self, answers: Tensor) -> Tensor:
        return self.target.decide(answers, self.threshold)

    def autocast(self) -> AbstractContextManager[Any]:
        # No cache of cast weights: it would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.low, cache_enabled=False) if self.low else nullcontext()

    def inputs(self, x: Any) -> Any:
        return moved(self.preprocess(moved(x, self.home)), self.device)

    def prepare(self, x: Any, y: Tensor | None) -> Pair:
        return self.inputs(x), None if y is None else self.encode(y).to(self.device)

    def output(self, x: Any, forward: Forward | None = None) -> Tensor:
        with self.autocast():
            output = called(self.model if forward is None else forward, x)  # a compiled module has no truth value
        if not isinstance(output, Tensor):
            raise Mistake(
                f"model gives a {type(output).__name__}, but loss '{self.terms.loss_name}' needs one tensor, "
                "or an output with .logits. For anything else, write a compute_loss."
            )
        return output

    def held_out_output(self, batch: Batch, forward: Forward | None) -> Tensor:
        model: Any = self.model if forward is None else forward
        return self.output(batch.x, model if batch.member is None else model.only(batch.member))

    def loss(self, batch: Batch, forward: Forward | None = None) -> Loss:
        return self.measure(self.output(batch.x, forward), batch.y)

    def aligned(self, output: Tensor, y: Tensor) -> Tensor:
        """For a user's loss: the output as it is, unless that loss would then take each row against every other."""
        if output.shape == y.shape or output.numel() != y.numel():
            return output
        if not self.terms.own_model:
            return output.reshape(y.shape)
        if self.reshapes is None and not torch.equal(y, y.roll(1, 0)):  # with equal targets, it makes no difference
            self.reshapes = broadcasts(self.criterion, output, y)
        return output.reshape(y.shape) if self.reshapes or output.shape[:1] != y.shape[:1] else output

    def misfit(self, output: Tensor, rows: int, needs: str, other_task: str) -> Mistake:
        """Anything that a loss would have to broadcast is refused."""
        width = self.target.width
        return Mistake(
            f"model gives {tuple(output.shape)}, but loss '{self.terms.loss_name}' needs {needs} {(rows, width)}. "
            + ("Give its last layer that many outputs." if self.terms.own_model else f"Set model.out_features={width}.")
            + f" If the task is {other_task}, set data.task={other_task}." * (self.description.source != "images")
        )

    def refuse_loss(self, target: str, advice: str) -> Mistake:
        return Mistake(f"loss '{self.terms.loss_name}' needs classes, but the target is {target}. {advice}")

    @property
    def scoring_rows(self) -> int:
        """With no gradients to keep, small inputs can go through many more at a time."""
        rows, inputs = self.terms.batch_size, self.description.inputs
        if not (self.FLAT and inputs.IS_TENSOR):
            return rows
        fitting = (1 << 18) // max(math.prod(inputs.shape), self.target.width // 16)
        return max(min(fitting, 16 * rows, MOST_SCORED), rows)

    def scoring(self, split: Split, ranks: devices.Ranks = devices.Ranks()) -> Scoring:
        return Scoring(split, self.inputs, self.scoring_rows, ranks.rank, ranks.world)

    def tally(self, tally: Tally, batch: Batch, forward: Forward | None = None) -> Any:
        """Scores a batch whose targets are as the split holds them, and returns the model's output."""
        output = self.held_out_output(batch, forward)
        tally.add_loss(self.measure(output, self.encode(batch.y).to(self.device)), batch.rows, self.summed)
        for name, metric in tally.metrics.items():
            form = self.for_binary_metrics if is_binary(metric) else self.for_metrics
            tally.add_own(name, *form(output.to(self.dtype), batch.y), batch.rows)
        if tally.in_full:
            self.count(tally, self.shaped(output, batch.rows).to(self.dtype), batch.y)
        return output

    def new_tally(self, split: str, monitor: str = "") -> Tally:
        in_full = (split, monitor) != ("train", "train/loss")
        metrics, monitored = self.terms.metrics if in_full else {}, monitor.partition("/")[2]
        tally = Tally(metrics, self.device, monitored, in_full, seeds=self.terms.own_code)
        tally.tunes = split == "val" and bool(self.tuned_for)
        return tally

    def result(self, tally: Tally, split: str, ranks: devices.Ranks = devices.Ranks()) -> dict[str, float]:
        tally.merge(ranks)
        if not tally.in_full:
            return {f"{split}/{name}": value for name, value in tally.means().items()}
        scores = tally.means() | self.scores(tally)
        ordered = {name: scores[name] for name in self.metric_names() if name in scores} | scores | tally.own(ranks)
        return {f"{split}/{name}": value for name, value in ordered.items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Modules' own ways take longer than a tiny model's pass, so they are kept for where the user's code is.
        modes = [(vars(module), module.training) for module in self.fixed_modules or self.learned.modules()]
        for attributes, _ in modes if self.fixed_modules else ():
            attributes["training"] = False
        if not self.fixed_modules:
            self.learned.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for attributes, training in modes:
                attributes["training"] = training

    def score(
        self,
        batches: Iterable[Batch],
        split: str,
        monitor: str = "",
        ranks: devices.Ranks = devices.Ranks(),
        forward: Forward | None = None,
    ) -> dict[str, float]:
        tally = self.new_tally(split, monitor)
        with self.evaluating():
            for batch in batches:
                if tally.begin(batch):
                    self.tally(tally, batch, forward)
        return self.result(tally, split, ranks)

    def answers(self, split: Split, forward: Forward | None = None) -> Iterator[Pair]:
        """Each batch's answers and targets, on the CPU."""
        # Python, and waking threads, would take longer than a built-in model does for a thousand short rows.
        short = len(self.description.inputs.shape) < 2 and self.target.width <= 128
        small = short and self.scoring_rows == MOST_SCORED and not self.terms.own_model
        for batch in replace(self.scoring(split), batch_size=self.scoring_rows * (8 if small else 1)):
            with self.evaluating():
                output = self.shaped(self.held_out_output(batch, forward), batch.rows)
            yield self.answer(output.cpu().double()), None if batch.y is None else batch.y.cpu()

    def forward(self, x: Tensor) -> Tensor:
        return self.answer(self.shaped(called(self.model, self.preprocess(x)), leaves(x)[0].shape[0]))

    def refuse_answers(self, verb: str) -> None:
        """Raises where the model's output has no meaning that trainkit knows."""
