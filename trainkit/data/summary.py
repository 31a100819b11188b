"""The target in a line or two: the task, the balance, and the score to beat."""

import torch

from trainkit.console import cell
from trainkit.data.dataset import Data
from trainkit.errors import listing


def of_target(data: Data, name: str, inferred: bool) -> list[str]:
    """`inferred` says that the target is numbers, which could as well have been read as the other task."""
    classes, train = data.description.classes, data.splits["train"].targets
    split = "val" if "val" in data.splits else "train"
    held_out = data.splits[split].targets
    other = f" (data.task={'regression' if classes else 'classification'} changes that)" * inferred
    if not classes:
        error = held_out - train.mean(0)
        span = f"from {cell(train.min().item())} to {cell(train.max().item())}"
        return [
            f"target {name}: regression{other}, {span}",
            f"always guessing the mean scores {split}/rmse {cell(error.square().mean().sqrt().item())}",
        ]
    counts = torch.bincount(train, minlength=len(classes))
    order = counts.argsort(descending=True, stable=True).tolist()
    balance = listing((f"{classes[index]} {counts[index] / len(train):.1%}" for index in order), 6)
    return [
        f"target {name}: classification{other}, {len(classes):,} classes: {balance}",
        f"always guessing the majority scores {split}/accuracy {cell((held_out == order[0]).double().mean().item())}",
    ]
