"""The processes that load a user's Dataset."""

import functools
import multiprocessing
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainkit import console
from trainkit.data.nested import leaves, packed
from trainkit.errors import Mistake
from trainkit.processes import die_with, usable_cores

FEWEST_ROWS_FOR_WORKERS = 256
TIMED, WORTH_A_PROCESS = 3, 0.002  # batches, and seconds for each. Fetching one from a worker takes about that long.
SMALL = 1 << 20  # bytes. A batch below this goes through a pipe sooner than shared memory is set up for it.
Request = tuple[int, list[int]]  # a seed, and rows


class Loader:
    """Serves one pass at a time over `batches`, whose items are whole batches.

    A forked worker starts at once, and sees the Dataset as it is now. A spawned one takes seconds, so it is kept.
    """

    def __init__(self, batches: Dataset[Any], name: str, workers: int) -> None:
        self.batches, self.name, self.workers = batches, name, min(workers, usable_cores())
        self.requests: list[Request] = []
        self.seconds: list[float] = []  # that the first batches took
        self.parallel: DataLoader[Any] | None = None

    def __call__(self, seed: int, rows: list[list[int]]) -> Iterator[Any]:
        for batch in self._batches([(seed, batch) for batch in rows]):
            if isinstance(batch, Mistake):
                raise batch
            yield batch

    def _batches(self, requests: list[Request]) -> Iterator[Any]:
        """Each row is seeded by itself, so where it is loaded changes only the time that takes."""
        while self.workers and requests and len(self.seconds) < TIMED:
            start, batch = time.perf_counter(), self.batches[requests.pop(0)]
            self.seconds.append(time.perf_counter() - start)
            yield batch
        slow = bool(self.workers and self.seconds) and statistics.median(self.seconds) > WORTH_A_PROCESS
        worthwhile = slow and len(requests) > 1 and sum(len(rows) for _, rows in requests) >= FEWEST_ROWS_FOR_WORKERS
        if worthwhile and self.parallel is None:
            self.parallel = self._start()
        self.requests[:] = requests
        if worthwhile and self.parallel is not None:
            yield from (pickle.loads(batch.data) if isinstance(batch, Packed) else batch for batch in self.parallel)
        else:
            yield from map(self.batches.__getitem__, requests)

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
            collate_fn=_for_the_way,
            worker_init_fn=functools.partial(_start_worker, None if method == "forkserver" else os.getpid()),
            multiprocessing_context=method,
            persistent_workers=method != "fork",
            generator=torch.Generator(),
        )


@dataclass
class Packed:
    data: bytes


def _for_the_way(batch: Any) -> Any:
    return Packed(packed(batch)) if sum(leaf.numel() * leaf.element_size() for leaf in leaves(batch)) < SMALL else batch


def _start_worker(parent: int | None, number: int) -> None:
    os.setpgrp()  # a Ctrl-C, or a SIGTERM to the group, must leave the workers to finish the step
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with(parent or os.getppid())
