"""What a model is trained to do. Each task is for one kind of target, and finds itself by that."""

from trainkit.tasks import classification, multilabel, positions, regression  # noqa: F401
from trainkit.tasks.ensemble import Ensemble
from trainkit.tasks.own_loss import AnyOutput, OwnLoss, OwnSteps
from trainkit.tasks.task import Loss, Task, Terms

__all__ = ["AnyOutput", "Ensemble", "Loss", "OwnLoss", "OwnSteps", "Task", "Terms"]
