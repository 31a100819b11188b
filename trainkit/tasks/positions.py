"""A class for each position: segmentation, tagging, and the next token."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.dataset import Pair, Split
from trainkit.data.description import Description
from trainkit.data.fields import Positions
from trainkit.data.nested import leaves
from trainkit.errors import Mistake
from trainkit.tasks import class_weights
from trainkit.tasks.outputs import Forward, logs
from trainkit.tasks.tally import Tally
from trainkit.tasks.task import DISTANCES, OVER_CLASSES, PER_CLASS, Loss, Task


class PerPosition(Task, target=Positions):
    DEFAULT_LOSS, FLAT, IN_ROWS = "cross_entropy", False, False

    def settle(self) -> None:
        loss, self.axis = self.criterion, self.description.class_axis
        if isinstance(loss, DISTANCES) or (isinstance(loss, PER_CLASS) and self.axis is not None):
            raise Mistake(
                f"loss '{self.terms.loss_name}' does not suit {self.target.count:,} scores at each position. "
                "Use loss=cross_entropy, or set data.task=regression."
            )
        if isinstance(loss, OVER_CLASSES):
            class_weights.check_length(loss, self.target.count)
        self.gives_probabilities &= not isinstance(loss, (*OVER_CLASSES, nn.BCEWithLogitsLoss))
        self.class_weights = class_weights.ClassWeights(loss, "weight") if class_weights.is_torchs(loss) else None

    @classmethod
    def fitted(
        cls, description: Description, output: Any, y: Tensor, model: nn.Module, own_loss: bool
    ) -> Description | None:
        """The model says how many classes there are, and along which axis."""
        target: Any = description.target
        if not isinstance(output, Tensor) or output.ndim < 2:
            return None
        found, wanted = list(output.shape), [side for side in y.shape[1:] if side > 1]
        if output.numel() == y.numel():
            return replace(description, class_axis=None) if target.count == 2 else None
        fits = {
            1: found[0] == len(y) and [side for side in found[2:] if side > 1] == wanted,
            -1: [side for side in found[1:-1] if side > 1] == wanted and found[0] == len(y),
        }
        # With as many classes as positions, only the last layer can tell, and whether the output was transposed since.
        last = [part for part in model.modules() if list(part.parameters(recurse=False))][-1:]
        first = len(wanted) > 1 or ("Conv" in type(last and last[0]).__name__) == output.is_contiguous()
        order = (1, -1) if first else (-1, 1)
        axis = next((axis for axis in order if fits[axis] and found[axis] >= target.count), None)
        return axis and replace(description, target=replace(target, count=found[axis]), class_axis=axis)  # type: ignore[return-value]

    @classmethod
    def better_loss(cls, description: Description) -> str | None:
        return super().better_loss(description) or (None if description.class_axis else "torch.nn.BCEWithLogitsLoss")

    def treatment(self) -> list[str]:
        return [f"the output's {'second' if self.axis == 1 else 'last'} axis is taken for the classes"] * bool(
            self.axis
        )

    def shaped(self, output: Tensor, rows: int) -> Tensor:
        """(rows, *positions, classes)"""
        if self.axis is None:
            output = output.squeeze(1) if output.ndim > self.target.axes + 1 else output
            output = output.squeeze(-1) if output.ndim > self.target.axes + 1 else output
            output = output.logit(1e-7) if self.gives_probabilities else output
            return torch.stack([torch.zeros_like(output), output], -1)
        return output.movedim(self.axis, -1)

    def arguments(self, output: Tensor, y: Tensor) -> Pair:
        output, count = output.to(self.dtype), self.target.count
        if self.own_loss:
            y = self.target.as_given(y, self.dtype)
            return self.aligned(output, y), y
        fits = count == 2 if self.axis is None else output.shape[self.axis] == count
        if not fits or output.numel() != y.numel() * (count if self.axis else 1):
            rows, *sides = y.shape
            raise Mistake(
                f"model gives {tuple(output.shape)}, but the targets {tuple(y.shape)} have {count:,} classes. It needs "
                f"{(rows, count, *sides)} or {(rows, *sides, count)}. For a quantity, set data.task=regression."
            )
        if isinstance(self.criterion, PER_CLASS):
            y = y.reshape(output.shape)
            if self.target.ignored is not None and not (counted := y != self.target.ignored).all():
                output, y = output[counted], y[counted]
            return output, y.to(output.dtype)
        if self.axis is None:
            raise Mistake(
                f"model gives one score for each target, and loss '{self.terms.loss_name}' needs one for each class. "
                "Use loss=bce."
            )
        if self.axis == 1:
            y = y.reshape(len(y), *output.shape[2:])
        else:
            output, y = self.shaped(output, len(y)).reshape(-1, count), y.flatten()
        return output.log_softmax(1) if isinstance(self.criterion, nn.NLLLoss) else output, y.long()

    def measure(self, output: Tensor, y: Tensor) -> Loss:
        output, y = self.arguments(output, y)
        if self.class_weights and not self.summed:
            return Loss(*self.class_weights.measure(self.criterion, output, y, may_weigh_nothing=True))
        if not y.numel():
            return Loss(output.sum(), output.new_zeros(()))
        by_position = isinstance(self.criterion, PER_CLASS) and not self.summed
        return Loss(self.criterion(output, y), output.new_full((), y.numel()) if by_position else None)

    def answer(self, output: Tensor) -> Tensor:
        return output.softmax(-1)

    def output_for(self, answers: Tensor, like: Tensor) -> Tensor:
        if self.axis is not None:
            return logs(answers).movedim(-1, self.axis)
        no, yes = answers.unbind(-1)
        return (yes if self.gives_probabilities else logs(yes) - logs(no)).reshape(like.shape)

    def metric_names(self) -> list[str]:
        return ["loss", "accuracy", *["iou"] * (self.target.axes > 1), "log_loss"]

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        y = y.flatten().long().cpu()
        counted = y != self.target.ignored if self.target.ignored is not None else torch.ones_like(y, dtype=torch.bool)
        guess, true = output.argmax(-1).flatten().cpu()[counted], y[counted]
        tally.add_mean("accuracy", (guess == true).sum(), len(true))
        if self.target.axes > 1:
            sets = true[guess == true], guess, true
            tally.add("classes", torch.stack([torch.bincount(each, minlength=self.target.count) for each in sets]))
        if tally.monitored == "log_loss":
            y = y.masked_fill(~counted, -100).to(output.device)
            tally.add_mean("log_loss", F.cross_entropy(output.flatten(0, -2), y, reduction="sum"), len(true))

    def scores(self, tally: Tally) -> dict[str, float]:
        if "classes" not in tally.sums:
            return {}
        hits, guessed, true = tally.sums["classes"].double()
        each = hits / (guessed + true - hits)
        return {"iou": float((each[1:] if len(each) == 2 else each).nanmean().nan_to_num(1))}

    def figures(self, split: Split, forward: Forward | None = None) -> dict[str, Any]:
        from trainkit.tasks import pictures

        (answers, y), x = next(self.answers(split, forward)), leaves(split.first(pictures.IN_A_STRIP)[0])[0]
        if answers.ndim != 4:
            return {}
        guess, y = answers.argmax(-1)[:, None], y.long()
        masks = {"true": y.masked_fill(y == (self.target.ignored or -1), 0).reshape(guess.shape), "predicted": guess}
        return {"masks": pictures.strips(({"input": x} if x.ndim == 4 else {}) | masks)}
