"""Scores of a whole split, from the model's outputs."""

import torch
from torch import Tensor

from trainkit.data.description import Description
from trainkit.training.objective import Objective


def names(description: Description) -> list[str]:
    count = len(description.classes)
    if not count:
        return ["loss", "rmse", "mae", "r2"]
    return ["loss", "accuracy", *["top5"] * (count > 5), "f1", *["auroc"] * (count == 2), "log_loss"]


def score(objective: Objective, output: Tensor, y: Tensor, split: str, monitor: str = "") -> dict[str, float]:
    """`output` is (rows, width), on the objective's device. `y` is in its own units."""
    scores = {"loss": objective(output, objective.encode(y).to(output.device))}
    if (split, monitor) != ("train", "train/loss"):
        answer, y = objective.answer(output.cpu().double()), y.cpu()
        scores |= _of_classes(answer, y) if objective.description.classes else _of_values(answer, y)
        if monitor.endswith("/log_loss"):  # else it would mostly repeat the loss
            scores["log_loss"] = -answer.gather(1, y[:, None]).clamp(min=1e-15).log().mean()
    return {f"{split}/{name}": float(value) for name, value in scores.items()}


def _of_classes(probabilities: Tensor, y: Tensor) -> dict[str, Tensor]:
    count, guess = probabilities.shape[1], probabilities.argmax(1)
    scores = {"accuracy": (guess == y).double().mean()}
    if count > 5:
        scores["top5"] = (probabilities.topk(5).indices == y[:, None]).any(1).double().mean()
    # Macro F1 over the classes that occur or are guessed. torchmetrics would build a classes x classes matrix for it.
    hits, guessed, true = (torch.bincount(v, minlength=count).double() for v in (y[guess == y], guess, y))
    scores["f1"] = (2 * hits / (guessed + true)).nanmean()
    if count == 2:
        scores["auroc"] = _auroc(probabilities[:, 1], y)
    return scores


def _auroc(scores: Tensor, y: Tensor) -> Tensor:
    """How often a positive row outranks a negative one. Importing torchmetrics would double `evaluate`'s time."""
    negatives, positives = scores[y == 0].sort().values, scores[y == 1]
    if not len(negatives) or not len(positives):
        return torch.tensor(0.5)
    below, not_above = (torch.searchsorted(negatives, positives, side=side) for side in ("left", "right"))
    return (below + not_above).double().mean() / (2 * len(negatives))


def _of_values(predicted: Tensor, y: Tensor) -> dict[str, Tensor]:
    error = predicted - y
    rmse, mae = error.square().mean().sqrt(), error.abs().mean()
    if len(y) == 1:  # one sample, such as a curve: its values are the population
        error, y = error.T, y.T
    missed, spread = error.square().sum(0), (y - y.mean(0)).square().sum(0)
    r2 = torch.where(spread > 0, 1 - missed / spread, (missed == 0).double())
    return {"rmse": rmse, "mae": mae, "r2": r2.mean()}
