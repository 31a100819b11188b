"""A toy task: the model points, and its answer is the direction."""

import torch
from toy.angle import Angle

from trainkit.tasks import Task


class Heading(Task, target=Angle):
    DEFAULT_LOSS, COMPARABLE = "mse", "degrees_error"

    def encode(self, y):
        return torch.cat([y.deg2rad().cos(), y.deg2rad().sin()], 1).to(self.dtype)

    def answer(self, output):
        return torch.atan2(output[:, 1:], output[:, :1]).rad2deg() % 360

    def metric_names(self):
        return ["loss", "degrees_error"]

    def usual_monitor(self, train, weighted):
        return "degrees_error"

    def count(self, tally, output, y):
        tally.add_mean("degrees_error", ((self.answer(output.cpu()) - y.cpu() + 180) % 360 - 180).abs().sum(), len(y))
