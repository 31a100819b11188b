"""What a data set says of itself. Plain data: a run stores it as data.json, and predicts from it."""

import math
from dataclasses import dataclass, field
from typing import Any

CLASSIFICATION, REGRESSION = "classification", "regression"
FEW = 20  # a target with up to this many whole numbers is taken for classes
MAX_CLASSES = 10_000


@dataclass
class Description:
    kind: str  # table, images, arrays, custom or curve
    raw_shape: list[int]  # one input as it is read, before preprocessing
    raw_dtype: str
    classes: list[str] = field(default_factory=list)  # empty for regression
    targets: list[str] = field(default_factory=lambda: ["target"])  # for regression, one for each output
    target_shape: list[int] = field(default_factory=list)  # one target before it was flattened
    # Inputs become (x - center) / scale, for each channel of an image or else each feature. Empty: left as they are.
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    target_center: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    ranges: dict[str, list[float]] = field(default_factory=dict)  # black and white, for each deep pixel type
    pad: int = 0  # black pixels added around an image
    # A table's raw row is its numbers, then a code for each category column.
    columns: list[dict[str, Any]] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)  # numbers that get an "is missing" input
    quantiles: list[list[float]] = field(default_factory=list)  # of each number's distinct values, once scaled
    levels: list[int] = field(default_factory=list)  # one-hot width of each category column
    reading: dict[str, Any] = field(default_factory=dict)  # how to read more files of this kind

    @property
    def task(self) -> str:
        return CLASSIFICATION if self.classes else REGRESSION

    @property
    def is_image(self) -> bool:
        return len(self.raw_shape) == 3

    @property
    def takes_image_files(self) -> bool:
        return self.is_image and self.raw_dtype == "uint8" and self.raw_shape[0] in (1, 3)

    @property
    def in_shape(self) -> tuple[int, ...]:
        """One input as the model gets it."""
        if self.kind == "table":
            return (len(self.center) + len(self.gaps) + sum(self.levels),)
        if self.is_image:
            channels, height, width = self.raw_shape
            return channels, height + 2 * self.pad, width + 2 * self.pad
        return tuple(self.raw_shape)

    @property
    def out_features(self) -> int:
        return len(self.classes or self.targets)

    def sizes(self) -> dict[str, Any]:
        """What a model's constructor may ask for, under the names that people commonly give it."""
        outputs = ["out_features", "num_classes", "n_classes", "classes", "output_size", "output_dim", "out_dim"]
        return {
            **dict.fromkeys(["in_shape", "input_shape"], self.in_shape),
            **dict.fromkeys(["in_features", "input_size", "input_dim", "in_dim"], math.prod(self.in_shape)),
            **dict.fromkeys(outputs, self.out_features),
            "in_channels": self.in_shape[0],
            "quantiles": self.quantiles,
        }
