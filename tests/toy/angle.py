"""A toy field: a direction in degrees, for which 359 is next to 0."""

from dataclasses import dataclass

import numpy as np

from trainkit.data.fields import Target


@dataclass
class Angle(Target):
    TASK = "angle"

    @property
    def width(self):
        return 2  # a point on the circle

    def encode(self, y, what):
        return np.asarray(y, np.float64).reshape(-1, 1) % 360

    def outputs(self):
        return "1 angle"

    def decode(self, decided):
        return decided[:, 0]

    def columns(self, answers, decided):
        return [("degrees", answers[:, 0])]
