"""One class for each row."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.dataset import Pair, Split
from trainkit.data.description import Description
from trainkit.data.fields import Classes
from trainkit.errors import Mistake
from trainkit.tasks import class_weights, findings
from trainkit.tasks.findings import Findings
from trainkit.tasks.outputs import Forward, gathered, logits, logs
from trainkit.tasks.ranking import Ranking
from trainkit.tasks.tally import Tally
from trainkit.tasks.task import DISTANCES, OVER_CLASSES, PER_CLASS, Loss, Task

MISTAKES = 16
SMOOTH = 1e-4


class Classification(Task, target=Classes):
    DEFAULT_LOSS = "cross_entropy"

    def settle(self) -> None:
        loss, width = self.criterion, self.target.width
        self.takes_threshold = width == 2
        self.one_hot = isinstance(loss, DISTANCES + PER_CLASS)
        class_weights.check_length(loss, width)
        plain = self.target.are_indices and not self.target.shape and "float" not in str(self.target.dtype)
        own = self.own_loss and self.terms.own_model and self.terms.scale_target is not True
        self.as_given = own and self.target.dtype is not None and not plain
        self.class_weights = None if self.as_given else class_weights.find(loss, width, self.target.ignored)
        self.may_weigh_nothing = bool(self.class_weights and self.class_weights.have_zeros(self.target.ignored))
        if self.target.ignored is not None and self.one_hot:
            raise Mistake(f"loss '{self.terms.loss_name}' cannot leave out the label {self.target.ignored}.")

    @classmethod
    def fitted(
        cls, description: Description, output: Any, y: Tensor, model: nn.Module, own_loss: bool
    ) -> Description | None:
        """A model may have scores for indices that no row has, as one with a vocabulary does."""
        target = description.target
        if not isinstance(output, Tensor) or output.shape[:1] != y.shape:
            return None
        width = output.numel() // len(y)
        description = replace(description, class_axis=None if width == 1 else 1)
        if width == target.width or (width, target.width) == (1, 2):
            return description
        indices = description.source in ("arrays", "custom") and all(map(str.isdecimal, target.classes))
        if indices and not own_loss and output.ndim == 2 and width > max(map(int, target.classes)):
            return replace(description, target=replace(target, classes=list(map(str, range(width)))))
        return None

    def shaped(self, output: Tensor, rows: int) -> Tensor:
        if output.shape == (rows, self.target.width):
            return output
        if output.ndim < 2 and rows == 1:  # after a model's squeeze()
            output = output.reshape(1, -1)
            if output.shape == (rows, self.target.width):
                return output
        if (
            self.target.width == 2
            and output.shape in [(rows,), (rows, 1)]
            and not isinstance(self.criterion, DISTANCES)
        ):
            # One score for the second class, as binary models usually give.
            output, symmetric = output.reshape(rows, 1), isinstance(self.criterion, PER_CLASS)
            if self.gives_probabilities and not isinstance(self.criterion, (*OVER_CLASSES, nn.BCEWithLogitsLoss)):
                return torch.cat([1 - output, output], 1) if symmetric else torch.cat([1 - output, output], 1).log()
            return torch.cat([-output if symmetric else torch.zeros_like(output), output], 1)
        raise self.misfit(output, rows, "a score for each class,", "regression")

    def arguments(self, output: Tensor, y: Tensor) -> Pair:
        if self.own_loss and output.numel() == len(y) and self.target.dtype is None:  # one score, for named classes
            signed = self.target.classes == ["-1", "1"]
            return output.to(self.dtype), (2 * y - 1 if signed else y).to(self.dtype).view(output.shape)
        if self.own_loss:
            y = self.target.as_given(y, self.dtype) if self.as_given else y
            return self.aligned(output.to(self.dtype), y), y
        output = self.shaped(output, len(y)).to(self.dtype)
        if self.one_hot:
            return output, torch.zeros_like(output).scatter_(1, y[:, None], 1)
        # This leaves log-probabilities as they are, so either kind of model works.
        return output.log_softmax(1) if isinstance(self.criterion, nn.NLLLoss) else output, y

    def measure(self, output: Tensor, y: Tensor) -> Loss:
        output, y = self.arguments(output, y)
        if not self.class_weights:
            return Loss(self.criterion(output, y))
        return Loss(*self.class_weights.measure(self.criterion, output, y, self.may_weigh_nothing))

    def answer(self, output: Tensor) -> Tensor:
        if not self.one_hot:
            return output.softmax(1)
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            return F.logsigmoid(output).softmax(1)
        # These outputs aim at 0 and 1 but may stray below 0. The smooth floor keeps their order.
        shares = (output + (output.square() + SMOOTH).sqrt()).clamp(min=1e-30)
        return shares / shares.sum(1, keepdim=True)

    def output_for(self, answers: Tensor, like: Tensor) -> Tensor:
        single, of_scores = like.numel() != answers.numel(), isinstance(self.criterion, nn.BCEWithLogitsLoss)
        if self.one_hot and not of_scores:
            output = answers - SMOOTH / 4 / answers.clamp(min=1e-30)
            output = output.clamp(0, 1) if isinstance(self.criterion, nn.BCELoss) else output
            return output[:, 1].reshape(like.shape) if single else output
        if not single:
            return logits(answers) if of_scores else logs(answers)
        if self.gives_probabilities and not isinstance(self.criterion, (*OVER_CLASSES, nn.BCEWithLogitsLoss)):
            return answers[:, 1].reshape(like.shape)
        return (logs(answers[:, 1]) - logs(answers[:, 0])).reshape(like.shape)

    def pooled(self, answers: Tensor, like: Tensor) -> Tensor:
        return logs(answers)

    def metric_names(self) -> list[str]:
        count = self.target.width
        of_two = ["auroc", "precision", "recall", "average_precision"] * (count == 2)
        return ["loss", "accuracy", *["top5"] * (count > 5), "f1", *of_two, "log_loss"]

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        count, y = self.target.width, y.cpu()
        counted = slice(None) if self.target.ignored is None else y != self.target.ignored
        output, y = output.cpu()[counted], y[counted]
        if count == 2 or tally.monitored == "log_loss":  # else it would mostly repeat the loss
            answer = self.answer(output.double())
            if tally.monitored == "log_loss":
                tally.add_mean("log_loss", -answer.gather(1, y[:, None]).clamp(min=1e-15).log().sum(), len(y))
        if count == 2:
            tally.add("ranked", [torch.stack([answer[:, self.target.positive], y == self.target.positive])])
            return
        guess = output.argmax(1)
        tally.add_mean("accuracy", (guess == y).sum(), len(y))
        if count > 5:
            tally.add_mean("top5", (output.topk(5).indices == y[:, None]).sum(), len(y))
        tally.add("classes", torch.stack([torch.bincount(v, minlength=count) for v in (y[guess == y], guess, y)]))

    def scores(self, tally: Tally) -> dict[str, float]:
        if "classes" in tally.sums:
            # Macro F1 over the classes that occur or are guessed. torchmetrics would build a classes x classes matrix.
            hits, guessed, true = tally.sums["classes"].double()
            return {"f1": float((2 * hits / (guessed + true)).nanmean())}
        probabilities, true = torch.cat(tally.sums["ranked"], 1).numpy()
        ranking = Ranking(probabilities, true > 0)
        decided = {"accuracy": ranking.accuracy, "f1": ranking.macro_f1}
        decided |= {"precision": ranking.precision, "recall": ranking.recall}
        ranked = {"auroc": ranking.auroc(), "average_precision": ranking.average_precision()}
        return self.at_threshold(tally, ranking, decided) | ranked

    def for_binary_metrics(self, output: Tensor, y: Tensor) -> Pair:
        return self.answer(self.shaped(output, len(y)))[:, -1], y.to(output.device)

    def usual_monitor(self, train: Split, weighted: bool) -> str:
        """Accuracy is blind to a rare class, and to class weights: an epoch that never predicts it may score best."""
        counts = self.target.counts(train.targets)
        rare = 2 * counts.min() * len(counts) < counts.sum()
        is_a_table = self.description.source == "table" or self.description.media  # as a backbone's features are
        return "loss" if weighted or rare or is_a_table else "accuracy"

    def errors(self, answers: Tensor, y: Tensor) -> Tensor:
        counted = (y >= 0) & (y < self.target.width)
        return -logs(answers[counted].gather(1, y[counted, None]))[:, 0]

    def _outcomes(self, split: Split, forward: Forward | None) -> tuple[Tensor, ...]:
        """For each row: the guess and the truth, the probability of each, and whether the row counts."""

        def reduced(answers: Tensor, y: Tensor) -> Tensor:
            classes = torch.stack([self.decide(answers), y], 1)
            return torch.cat([classes, answers.gather(1, classes.clamp(0, self.target.width - 1))], 1)

        guess, y, sureness, truth = gathered((reduced(*pair) for pair in self.answers(split, forward)), len(split)).T
        return guess.long(), y.long(), sureness, truth, (y >= 0) & (y < self.target.width)

    def findings(self, split: Split, forward: Forward) -> Findings:
        from trainkit.tasks import pictures

        guess, y, sureness, truth, counted = (each.numpy() for each in self._outcomes(split, forward))
        wrong, names = findings.worst_first(-truth, counted & (guess != y)), self.target.classes
        columns = {"truth": [names[n] for n in y[wrong]], "prediction": [names[n] for n in guess[wrong]]}
        columns |= {"p_truth": truth[wrong].astype("f"), "p_prediction": sureness[wrong].astype("f")}
        guess, y, sureness = guess[counted], y[counted], sureness[counted]
        said, happened, of_what = sureness, guess == y, "the predicted class"
        if len(names) == 2:
            positive = self.target.positive
            said, happened, of_what = np.where(guess == positive, said, 1 - said), y == positive, names[positive]
        calibration, drawn = findings.calibration(said, happened, of_what)
        counts = (np.bincount(each, minlength=len(names)) for each in (y[guess == y], guess, y))
        text = [findings.by_class("class", names, *counts), findings.confusions(names, guess, y), calibration]
        matrix = functools.partial(pictures.draw_confusion, torch.from_numpy(guess), torch.from_numpy(y), names)
        return Findings("\n\n".join(text), [matrix, drawn], wrong, columns)

    def figures(self, split: Split, forward: Forward | None = None) -> dict[str, Any]:
        from trainkit.tasks import pictures

        (guess, y, sureness, truth, counted), classes = self._outcomes(split, forward), self.target.classes
        figures = {"confusion_matrix": pictures.confusion(guess[counted], y[counted], classes)}
        worst = [row for row in truth.masked_fill(~counted, 2).argsort()[:MISTAKES].tolist() if counted[row]]
        guesses = {row: (classes[y[row]], classes[guess[row]]) for row in worst if guess[row] != y[row]}
        if guesses and self.description.inputs.IS_IMAGE:
            images = next(split.read([torch.tensor(list(guesses))]))[0]
            return figures | {"worst_mistakes": pictures.gallery(images, list(guesses.values()))}
        lines = [
            f"row {int(split.rows[row]) + 1}: {true} taken for {guess} (p = {sureness[row]:.2f})"
            for row, (true, guess) in guesses.items()
        ]
        return figures | ({"worst_mistakes": "\n".join(lines)} if lines else {})
