"""What every field answers. A subclass is a dataclass of plain values, and is stored under its own name."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.errors import Mistake


@dataclass
class Field:
    KINDS: ClassVar[dict[str, type["Field"]]] = {}

    def __init_subclass__(cls) -> None:
        Field.KINDS[cls.__name__.lower()] = cls

    def stored(self) -> dict[str, Any]:
        return {"field": type(self).__name__.lower(), **dataclasses.asdict(self)}

    @staticmethod
    def restored(values: dict[str, Any]) -> Any:
        """Raises KeyError for a missing key. With its default, such as no scaling, predictions would be wrong."""
        kind, found = Field.KINDS[values["field"]], {}
        for each in dataclasses.fields(kind):
            found[each.name] = values[each.name]
            if each.default_factory in (list, dict) and not isinstance(found[each.name], each.default_factory):
                raise KeyError(each.name)
        return kind(**found)

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Learns what it needs from the training `rows`."""

    def about(self) -> dict[str, Any]:
        """For an export's metadata."""
        return {}


@dataclass
class Input(Field):
    raw_shape: list[int]  # one input as it is read, before preprocessing
    raw_dtype: str
    # Inputs become (x - center) / scale. Empty: they are left as they are.
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    IS_IMAGE: ClassVar[bool] = False
    IS_TENSOR: ClassVar[bool] = True  # of one shape, so that a made-up one can stand in for it

    @property
    def shape(self) -> tuple[int, ...]:
        """One input as the model gets it."""
        return tuple(self.raw_shape)

    @property
    def treatment(self) -> str:
        return "standardised" if self.center else "unchanged"

    @property
    def identity(self) -> list[Any]:
        """What, besides the raw values, says which data this is."""
        return []

    def sizes(self) -> dict[str, Any]:
        """What a model's constructor may ask for, under the names that people commonly give it."""
        return {
            **dict.fromkeys(["in_shape", "input_shape"], self.shape),
            **dict.fromkeys(["in_features", "input_size", "input_dim", "in_dim"], math.prod(self.shape)),
            "in_channels": self.shape[0],
        }

    def groups(self) -> dict[str, tuple[int, Any]]:
        """Each of the user's columns: its tensor among the raw ones, and its places there."""
        flat = self.IS_TENSOR and len(self.raw_shape) == 1
        return {f"x{place}": (0, [place]) for place in range(self.raw_shape[0] if flat else 0)}

    def module(self, dtype: torch.dtype) -> nn.Module:
        """From raw inputs to the model's. The same one serves training, prediction and export."""
        raise NotImplementedError

    def read(self, x: Any, what: str) -> Any:
        """Arrays that a user gives, as raw rows."""
        raise NotImplementedError

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        """Made-up raw inputs of the usual size, for a model of `dtype`."""
        raise NotImplementedError

    def as_indices(self) -> "Input":
        """For a model that starts with an embedding."""
        return self


@dataclass
class Target(Field):
    names: list[str] = field(default_factory=lambda: ["target"])  # its columns
    classes: list[str] = field(default_factory=list)  # what the probabilities are of

    TASK: ClassVar[str | None] = None  # its name in data.task
    ignored = None  # type: int | None  # a label that the loss leaves out, and that is no class

    @property
    def width(self) -> int:
        return len(self.classes or self.names)

    @property
    def prior_scores(self) -> list[float]:
        """The best outputs for a model that knows nothing of its inputs, if those are not zeros."""
        return []

    def sizes(self) -> dict[str, Any]:
        names = ["out_features", "num_classes", "n_classes", "classes", "output_size", "output_dim", "out_dim"]
        return dict.fromkeys(names, self.width) | {"prior_scores": self.prior_scores}

    def encode(self, y: np.ndarray, what: str) -> np.ndarray:
        """A user's targets as a Split holds them."""
        raise NotImplementedError

    def as_given(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Encoded targets with their own values and shape, for the user's own code. Floats get `dtype`."""
        return y.to(dtype) if y.is_floating_point() else y

    def strata(self, y: np.ndarray) -> np.ndarray | None:
        """Whole numbers from 0, of which each split should get its share."""
        return None

    def balance(self, against_the_rest: bool) -> list[float]:
        """Weights that make each class count the same: as all others do, or `against_the_rest` as they do together."""
        raise Mistake("loss.weight=balanced needs one class for each row, or labels. Give numbers, or remove it.")

    def outputs(self) -> str:
        """For the header."""
        raise NotImplementedError

    def summary(self, train: Tensor, held_out: Tensor, split: str, inferred: bool) -> tuple[str, str] | None:
        """The task with its balance, and the score to beat. `inferred` says that it could be another task."""
        return None

    def decide(self, answers: Tensor, threshold: float) -> Tensor:
        """From probabilities to the choice among them."""
        return answers

    def decode(self, decided: np.ndarray) -> np.ndarray:
        """As the user's own targets are."""
        return decided

    def columns(self, answers: np.ndarray, decided: np.ndarray) -> list[tuple[str, Any]]:
        """Of a file of predictions: each one's name, and its values."""
        raise NotImplementedError

    def about(self) -> dict[str, Any]:
        return {"task": self.TASK} | ({"classes": self.classes} if self.classes else {"targets": self.names})
