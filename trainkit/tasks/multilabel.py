"""Any number of labels for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.dataset import Pair
from trainkit.data.fields import Labels
from trainkit.tasks import class_weights
from trainkit.tasks.tally import Tally
from trainkit.tasks.task import DISTANCES, OVER_CLASSES, Task


class Multilabel(Task, target=Labels):
    DEFAULT_LOSS = "bce"

    def settle(self) -> None:
        if isinstance(self.criterion, OVER_CLASSES):
            raise self.refuse_loss("several labels for each row", "Use loss=bce.")
        class_weights.check_length(self.criterion, self.target.width)
        self.gives_probabilities |= isinstance(self.criterion, DISTANCES)
        self.gives_probabilities &= not isinstance(self.criterion, nn.BCEWithLogitsLoss)

    def encode(self, y: Tensor) -> Tensor:
        return y.to(self.dtype)

    def answer(self, output: Tensor) -> Tensor:
        return output.clamp(0, 1) if self.gives_probabilities else output.sigmoid()

    def metric_names(self) -> list[str]:
        return ["loss", "accuracy", "f1", "log_loss"]

    def count(self, tally: Tally, output: Tensor, y: Tensor) -> None:
        answer, y = self.answer(output).cpu(), y.cpu()
        guess, true = answer > 0.5, y > 0.5
        tally.add_mean("accuracy", (guess == true).all(1).sum(), len(y))
        tally.add_mean("f1", 2 * (guess & true).sum(), guess.sum() + true.sum())
        if tally.monitored == "log_loss":
            tally.add_mean("log_loss", F.binary_cross_entropy(answer, y.to(answer), reduction="sum"), y.numel())

    def for_metrics(self, output: Tensor, y: Tensor) -> Pair:
        return output, y.to(output.device, torch.long)
