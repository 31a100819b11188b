"""One or more numbers for each row."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.data.dataset import Pair, Split
from trainkit.data.description import Description
from trainkit.data.fields import Quantity
from trainkit.data.fields.scaling import needs_double
from trainkit.data.nested import leaves
from trainkit.errors import Mistake
from trainkit.tasks import findings
from trainkit.tasks.findings import Findings
from trainkit.tasks.outputs import Forward, called, gathered, logits, logs
from trainkit.tasks.tally import Tally
from trainkit.tasks.task import DISTANCES, OVER_CLASSES, PER_CLASS, Task

MOST_DRAWN = 5000


class Regression(Task, target=Quantity):
    DEFAULT_LOSS, COMPARABLE, ERROR = "mse", "rmse", "RMSE"

    def settle(self) -> None:
        target, terms, loss = self.target, self.terms, self.criterion
        shares = bool(target.span) and 0 <= target.span[0] <= target.span[1] <= 1
        of_shares = isinstance(loss, PER_CLASS) or (isinstance(loss, nn.CrossEntropyLoss) and len(target.shape) == 1)
        if isinstance(loss, OVER_CLASSES + PER_CLASS) and not (
            of_shares and shares and (target.width > 1 or isinstance(loss, PER_CLASS))
        ):
            raise self.refuse_loss("a quantity", "Use loss=mse, l1 or huber, or set data.task=classification.")
        self.own_loss = type(loss) not in DISTANCES + PER_CLASS + OVER_CLASSES
        prepared = self.description.source == "custom" or (
            self.description.source == "arrays" and target.near_unit_scale
        )
        auto, scalable = terms.scale_target == "auto", bool(target.center) and not of_shares
        wanted = not self.own_loss and not (terms.own_model and prepared) if auto else terms.scale_target
        self.scales_target = scalable and bool(wanted)
        if target.offset and of_shares:
            raise Mistake(f"data.scale_target=log does not suit loss '{terms.loss_name}', which takes shares.")
        self.in_logs = not self.scales_target and (isinstance(loss, nn.KLDivLoss) or getattr(loss, "log_input", False))
        # A built-in model starts with outputs near 0, and would take long to reach the target's units by itself.
        self.scales_output = scalable and auto and self.own_loss and not (terms.own_model or self.in_logs)
        scaled = self.scales_target or self.scales_output
        self.needs_double = scaled and needs_double(target.center, target.scale)
        # In float64 and on the CPU, whatever the device: targets can be large numbers that differ little.
        self.center = torch.tensor(target.center if scaled else 0, dtype=torch.float64)
        self.scale = torch.tensor(target.scale if scaled else 1, dtype=torch.float64)
        self.offset = torch.tensor(target.offset or 0, dtype=torch.float64)
        self.floor = torch.tensor([-math.inf if each is None else each for each in target.floor])
        self.units = [each.to(self.device, self.dtype) for each in (self.center, self.scale)]

    @classmethod
    def better_loss(cls, description: Description) -> None:
        return None

    @property
    def row_shape(self) -> list[int]:
        return self.target.shape

    def encode(self, y: Tensor) -> Tensor:
        if self.scales_target:
            y = self.target.logs(y) if self.target.offset else y
            return ((y - self.center.to(y.device)) / self.scale.to(y.device)).to(self.dtype)
        return self.target.as_given(y, self.dtype) if self.own_loss else y.to(self.dtype)

    def arguments(self, output: Tensor, y: Tensor) -> Pair:
        if self.scales_target or not self.own_loss:
            return super().arguments(output, y)
        output = output.to(self.dtype)
        if self.scales_output:
            output = self.shaped(output, len(y)) * self.units[1] + self.units[0]
        return self.aligned(output, y), y

    def answer(self, output: Tensor) -> Tensor:
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            return output.sigmoid()
        if isinstance(self.criterion, nn.CrossEntropyLoss):  # soft labels
            return output.softmax(1)
        if self.in_logs:
            return output.exp()
        values = output * self.scale.to(output) + self.center.to(output)
        values = values.exp() - self.offset.to(output) if self.target.offset else values
        return values.maximum(self.floor.to(output)) if self.target.floor else values

    def exact_answer(self, output: Tensor, rows: int) -> Tensor:
        """In the target's own units, float32 may be too coarse. MPS has nothing finer."""
        return super().exact_answer(output if output.is_mps else output.double(), rows)

    def output_for(self, answers: Tensor, like: Tensor) -> Tensor:
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            output = logits(answers)
        elif self.in_logs or isinstance(self.criterion, nn.CrossEntropyLoss):
            output = logs(answers)
        else:
            output = logs(answers + self.offset.to(answers)) if self.target.offset else answers
            output = (output - self.center.to(answers)) / self.scale.to(answers)
        return output.reshape(like.shape).to(torch.promote_types(like.dtype, torch.float32))

    def pooled(self, answers: Tensor, like: Tensor) -> Tensor:
        return (answers if self.needs_double else answers.to(like.dtype)).reshape(like.shape)

    def forward(self, x: Tensor) -> Tensor:
        output = self.shaped(called(self.model, self.preprocess(x)), leaves(x)[0].shape[0])
        return self.answer(output.double() if self.needs_double else output)

    def tolerance(self, answers: Tensor) -> Tensor:
        if self.target.offset:
            return answers.abs() + self.offset
        return self.scale + (answers - self.center).abs()

    def metric_names(self) -> list[str]:
        return ["loss", "rmse", "mae", "r2"]

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        y = y.cpu()
        error = self.answer(output.cpu().double()) - y
        y = y - torch.tensor(self.target.center or 0, dtype=y.dtype)  # keeps the variance exact when the mean is huge
        tally.add_mean("mae", error.abs().sum(), error.numel())
        tally.add("moments", torch.stack([error.square().sum(0), y.sum(0), y.square().sum(0)]))
        tally.add("rows", len(y))

    def scores(self, tally: Tally) -> dict[str, float]:
        moments, rows = tally.sums["moments"], tally.sums["rows"]
        rmse = (moments[0].mean() / rows).sqrt()
        if rows == 1:  # one sample, such as a curve: its values are the population
            moments, rows = moments.sum(1, keepdim=True), moments.shape[1]
        missed, total, squares = moments
        spread = squares - total.square() / rows
        r2 = torch.where(spread > 1e-12 * squares, 1 - missed / spread, (missed == 0).double())
        return {"rmse": float(rmse), "r2": float(r2.mean())}

    def for_metrics(self, output: Tensor, y: Tensor) -> Pair:
        values = self.answer(self.shaped(output, len(y)).cpu().double())
        shape = self.target.shape if self.target.width > 1 else []
        return tuple(each.reshape(len(y), *shape).to(self.device, self.dtype) for each in (values, y))  # type: ignore[return-value]

    def treatment(self) -> list[str]:
        if self.target.offset:
            added = f" + {self.target.offset[0]:g}" * (self.target.width == 1 and self.target.offset[0] > 0)
            return [f"it trains on log(target{added}), standardised"]
        if self.scales_output:
            return ["the model's output is brought to the target's units"]
        return [
            "targets standardised (data.scale_target=false changes that)" if self.scales_target else "targets unchanged"
        ]

    def errors(self, answers: Tensor, y: Tensor) -> Tensor:
        return (answers - y).square().mean(1)

    def overall(self, errors: Tensor) -> float:
        return float(errors.mean().sqrt())

    def findings(self, split: Split, forward: Forward) -> Findings:
        answers, y = gathered((torch.stack(pair, 1) for pair in self.answers(split, forward)), len(split)).unbind(1)
        errors, names = self.errors(answers, y).numpy(), self.target.names
        wrong, columns = findings.worst_first(errors, errors > 0), dict[str, Any]()
        for place, name in enumerate(names[: findings.MOST_LISTED]):
            true, predicted, end = y.numpy()[wrong, place], answers.numpy()[wrong, place], f"_{name}" * (len(names) > 1)
            columns |= {f"truth{end}": true, f"prediction{end}": predicted, f"error{end}": predicted - true}
        return Findings(*findings.residuals(names, answers.numpy(), y.numpy()), wrong, columns)

    def figures(self, split: Split, forward: Forward | None = None) -> dict[str, Any]:
        from trainkit.tasks import pictures

        shape = self.target.shape
        if self.description.source == "curve":
            answers, y = next(self.answers(split, forward))
            return {"fit": pictures.fit_of_curve(answers[0], y[0])}
        if len(shape) in (2, 3) and min(shape[-2:]) > 4:
            answers, y = next(self.answers(split, forward))
            images = {"true": y, "predicted": answers}
            return {
                "predicted_vs_true": pictures.strips({k: v.view(len(y), -1, *shape[-2:]) for k, v in images.items()})
            }
        pairs = gathered((torch.stack([a[:, :4], y[:, :4]], 1) for a, y in self.answers(split, forward)), len(split))
        pairs = pairs[:: max(1, len(pairs) // MOST_DRAWN)]
        return {"predicted_vs_true": pictures.predicted_against_true(pairs[:, 0], pairs[:, 1], self.target.names[:4])}
