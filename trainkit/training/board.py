"""What TensorBoard shows of a run."""

import contextlib
import copy
import io
import itertools
import textwrap
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainkit.files import naming


class EventFile(FileWriter):
    """Writes in the caller's thread. The stock writer's own thread hides a full disk, and loses its queue to a kill."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Numbered, not dated: TensorBoard reads the files in order of name, and clocks differ between machines.
        names = (folder / f"events.out.tfevents.{number:04d}" for number in itertools.count())
        self.path = next(path for path in names if not path.exists())
        with naming(self.path):
            self.records = RecordWriter(self.path.open("xb", buffering=0))
        self.add_event(Event(file_version="brain.Event:2"))
        # Makes TensorBoard drop what an earlier process logged beyond its last checkpoint.
        self.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or 0)
        with naming(self.path):
            self.records.write(event.SerializeToString())

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.records.close()


class Writer(SummaryWriter):
    def __init__(self, file: EventFile) -> None:
        self.file = file
        super().__init__(str(file.path.parent))

    def _get_file_writer(self) -> EventFile:
        return self.file


class Board(Logger):
    """Also Lightning's logger, so that a callback's `self.log` and `logger.experiment` land in the same place."""

    name, version = "", ""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__()
        self.file = EventFile(folder, first_step)
        self.experiment = Writer(self.file)

    @property
    def save_dir(self) -> str:
        return str(self.file.path.parent)

    @property
    def log_dir(self) -> str:
        return self.save_dir

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """As one event. With `add_scalar`, a point would take as long as ten steps of a small model."""
        event = Event()
        for tag, value in metrics.items():
            event.summary.value.add(tag=tag, simple_value=float(value))
        self.file.add_event(event, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if params:
            values = {key: v if isinstance(v, int | float | str) else str(v) for key, v in params.items()}
            # The session's start alone: TensorBoard then lists every scalar as a metric, and gets no false point.
            self.file.add_summary(hparams(values, {})[1])

    def log_text(self, tag: str, text: str, step: int = 0) -> None:
        # Indented, it is a code block, so Markdown and HTML in the user's values stay text.
        self.experiment.add_text(tag, textwrap.indent(text, "    "), step)

    def log_weights(self, model: nn.Module, step: int) -> None:
        for name, parameter in model.named_parameters():
            values = parameter.detach().flatten()
            sample = values[:: max(1, len(values) // 20_000)].cpu().numpy().astype(np.float64)
            if len(sample) and np.isfinite(sample).all():
                # `add_histogram` calls BLAS, whose threads then spin for a tenth of a second on the cores that train.
                counts, edges = np.histogram(sample, 32)
                sums = sample.min(), sample.max(), len(sample), sample.sum(), np.square(sample).sum()
                self.experiment.add_histogram_raw(f"weights/{name}", *sums, edges.tolist(), [0, *counts.tolist()], step)

    def log_model(self, model: nn.Module, x: Tensor) -> str | None:
        """Adds the model's graph, or returns why that cannot be done."""
        try:
            # torch prints the error as well as raising it, and warns of all that a trace would get wrong.
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                # A picture needs no check of the trace, whose imports take half a second.
                self.experiment.add_graph(torch.jit.trace(copy.deepcopy(model).eval(), x, check_trace=False), x)
        except Exception as error:  # a model that cannot be traced still trains
            return str(error).partition("\n")[0]
        return None
