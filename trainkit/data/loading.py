"""The processes that load a user's Dataset."""

import functools
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainkit import console
from trainkit.errors import Mistake
from trainkit.processes import die_with, usable_cores

FEWEST_ROWS_FOR_WORKERS = 256
Request = tuple[int, list[int]]  # a seed, and rows


class Loader:
    """Serves one pass at a time over `batches`, whose items are whole batches.

    A forked worker starts at once, and sees the Dataset as it is now. A spawned one takes seconds, so it is kept.
    """

    def __init__(self, batches: Dataset[Any], name: str, workers: int) -> None:
        self.batches, self.name, self.workers = batches, name, min(workers, usable_cores())
        self.requests: list[Request] = []
        self.parallel: DataLoader[Any] | None = None

    def __call__(self, seed: int, rows: list[list[int]]) -> Iterator[Any]:
        self.requests[:] = [(seed, batch) for batch in rows]
        worthwhile = len(rows) > 1 and sum(map(len, rows)) >= FEWEST_ROWS_FOR_WORKERS
        if worthwhile and self.workers and self.parallel is None:
            self.parallel = self._start()
        parallel = self.parallel if worthwhile else None
        for batch in map(self.batches.__getitem__, self.requests) if parallel is None else parallel:
            if isinstance(batch, Mistake):
                raise batch
            yield batch

    def _start(self) -> DataLoader[Any] | None:
        method = multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")
        if method != "fork":
            try:
                with open(os.devnull, "wb") as nowhere:
                    pickle.dump(self.batches, nowhere)
            except Exception as error:  # pickle raises many kinds. A lambda among the transforms is the usual cause.
                console.say(f"{self.name} is loaded without workers, because it cannot be pickled: {error}")
                self.workers = 0
                return None
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=self.requests,
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, None if method == "forkserver" else os.getpid()),
            multiprocessing_context=method,
            persistent_workers=method != "fork",
            generator=torch.Generator(),
        )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(parent: int | None, number: int) -> None:
    os.setpgrp()  # a Ctrl-C, or a SIGTERM to the group, must leave the workers to finish the step
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with(parent or os.getppid())
