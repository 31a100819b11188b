"""Any number of labels for each row."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.dataset import Pair, Split
from trainkit.data.fields import Labels
from trainkit.tasks import class_weights, findings
from trainkit.tasks.findings import Findings
from trainkit.tasks.outputs import Forward, gathered, logits, logs
from trainkit.tasks.ranking import Ranking, all_right
from trainkit.tasks.tally import Tally
from trainkit.tasks.task import DISTANCES, OVER_CLASSES, Task


class Multilabel(Task, target=Labels):
    DEFAULT_LOSS = "bce"

    def settle(self) -> None:
        if isinstance(self.criterion, OVER_CLASSES):
            raise self.refuse_loss("several labels for each row", "Use loss=bce.")
        self.takes_threshold = True
        class_weights.check_length(self.criterion, self.target.width)
        self.gives_probabilities |= isinstance(self.criterion, DISTANCES)
        self.gives_probabilities &= not isinstance(self.criterion, nn.BCEWithLogitsLoss)

    def encode(self, y: Tensor) -> Tensor:
        return y.to(self.dtype)

    def answer(self, output: Tensor) -> Tensor:
        return output.clamp(0, 1) if self.gives_probabilities else output.sigmoid()

    def output_for(self, answers: Tensor, like: Tensor) -> Tensor:
        return (answers if self.gives_probabilities else logits(answers)).reshape(like.shape)

    def metric_names(self) -> list[str]:
        return ["loss", "accuracy", "f1", "log_loss"]

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        answer, y = self.answer(output.cpu().double()), y.cpu()
        guess, true = self.decide(answer), y > 0.5
        if tally.tunes:
            tally.add("ranked", [torch.stack([answer, true])])
        tally.add_mean("accuracy", (guess == true).all(1).sum(), len(y))
        tally.add_mean("f1", 2 * (guess & true).sum(), guess.sum() + true.sum())
        if tally.monitored == "log_loss":
            tally.add_mean("log_loss", F.binary_cross_entropy(answer, y.to(answer), reduction="sum"), y.numel())

    def scores(self, tally: Tally) -> dict[str, float]:
        if not tally.tunes:
            return {}
        probabilities, true = torch.cat(tally.sums["ranked"], 1).numpy()
        ranking, accuracy = Ranking(probabilities, true > 0), all_right(probabilities, true > 0)
        return self.at_threshold(tally, ranking, {"accuracy": accuracy, "f1": ranking.f1})

    def errors(self, answers: Tensor, y: Tensor) -> Tensor:
        return -logs(torch.where(y > 0.5, answers, 1 - answers)).mean(1)

    def findings(self, split: Split, forward: Forward) -> Findings:
        answers, y = gathered((torch.stack(pair, 1) for pair in self.answers(split, forward)), len(split)).unbind(1)
        guess, true, names = self.decide(answers).numpy(), y.numpy() > 0.5, np.array(self.target.classes)
        wrong = findings.worst_first(self.errors(answers, y).numpy(), (guess != true).any(1))
        joined = (self.target.separator or ";").join
        columns = {"truth": [joined(names[row]) for row in true[wrong]]}
        columns["prediction"] = [joined(names[row]) for row in guess[wrong]]
        calibration, drawn = findings.calibration(answers.numpy().ravel(), true.ravel(), "a label")
        scores = findings.by_class("label", self.target.classes, (guess & true).sum(0), guess.sum(0), true.sum(0))
        return Findings(f"{scores}\n\n{calibration}", [drawn], wrong, columns)

    def for_metrics(self, output: Tensor, y: Tensor) -> Pair:
        return output, y.to(output.device, torch.long)
