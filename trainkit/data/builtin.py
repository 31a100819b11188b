"""Data that needs no file and no network."""

import importlib.util
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.data.assemble import assemble
from trainkit.data.dataset import Data, Split
from trainkit.data.description import Description
from trainkit.data.fields import Array, Classes, Image, Quantity
from trainkit.data.rows import fingerprint
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake, suggest

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sin": lambda x: (2 * math.pi * x).sin(),
    "cos": lambda x: (2 * math.pi * x).cos(),
    "square": torch.square,
    "sqrt": torch.sqrt,
    "abs": lambda x: (2 * x - 1).abs(),
    "step": lambda x: (x >= 0.5).double(),
    "exp": torch.exp,
}


def digits(splitter: Splitter, size: int = 32) -> Data:
    # Read from scikit-learn's own file: importing sklearn.datasets takes longer than training does.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    rows = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",", dtype=np.int64)
    small = torch.from_numpy(rows[:, :-1]).view(-1, 1, 8, 8) * (255 / 16)
    x = F.interpolate(small, size, mode="bilinear").round().byte().numpy()
    description = Description("images", Image([1, size, size], "uint8"), Classes(classes=list("0123456789")))
    return assemble("digits", description, {"train": (x, rows[:, -1].copy())}, splitter)


def curve(size: int = 100, function: str | Callable[[Tensor], Tensor] = "sin") -> Data:
    if isinstance(function, str):
        if function not in FUNCTIONS:
            raise Mistake(f"data.function has no choice '{function}'. {suggest(function, FUNCTIONS)}")
        function = FUNCTIONS[function]
    points = torch.linspace(0, 1, size, dtype=torch.float64)
    x, y = points.numpy()[None], np.asarray(function(points), np.float64).reshape(1, -1)
    if y.shape != x.shape or not np.isfinite(y).all():
        raise Mistake(f"data.function must give a finite number for each of the {size} points from 0 to 1.")
    description = Description("curve", Array([size], "float64"), Quantity([f"y{n}" for n in range(size)], shape=[size]))
    return Data("curve", description, {"train": Split.of(x, y)}, fingerprint(x, y))
