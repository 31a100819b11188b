"""The workers on this machine: started once, replaced when a trial kills one, and never left behind."""

import os
import queue
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

from trainkit.errors import Interrupted, Mistake, RunFailed
from trainkit.processes import Child, Message, Stop, ending, usable_cores
from trainkit.runs.folder import SweepFolder

MOST_IDLE_DEATHS = 3  # a worker that keeps dying with no trial in hand will not do better next time


def visible_gpus(device: str) -> list[str]:
    """Found without torch, whose import the workers are already paying for."""
    if device not in ("auto", "gpu") or not shutil.which("nvidia-smi"):
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    found = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return found.stdout.split() if found.returncode == 0 else []


class Pool:
    def __init__(self, workers: int | None, most: int, device: str, stop: Stop) -> None:
        self.gpus, self.stop = visible_gpus(device), stop
        size = max(min(workers or len(self.gpus) or usable_cores(), most), 1)
        self.cores_each = max(usable_cores() // size, 1)
        self.inbox: queue.Queue[tuple[Child, Message]] = queue.Queue()
        self.children: list[Child] = []
        self.children += map(self._start, range(size))

    def _start(self, number: int) -> Child:
        env = {"OMP_NUM_THREADS": str(self.cores_each)}
        env |= {"CUDA_VISIBLE_DEVICES": self.gpus[number % len(self.gpus)]} if self.gpus else {}
        return Child("trainkit.sweeps.worker", self.inbox, env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for child in self.children:
            child.kill()

    def _messages(self, tick: Callable[[], None] = lambda: None) -> Iterator[tuple[int, Message]]:
        """What the workers say, with their numbers. After a signal, it lets all save, and raises Interrupted."""
        while not self.stop.signal:
            tick()
            with suppress(queue.Empty):
                child, message = self.inbox.get(timeout=0.1)
                if "fatal" in message:
                    raise (Mistake if message["mistake"] else RunFailed)(*message["fatal"])
                if "stopped" in message:
                    self.stop.signal = self.stop.signal or message["stopped"]
                elif child in self.children:
                    number = self.children.index(child)
                    if "exit" in message:
                        child.kill()
                        self.children[number] = self._start(number)
                    yield number, message
        self.halt(self.stop.signal)
        raise Interrupted(self.stop.signal)

    def halt(self, signal: int) -> None:
        """Lets each worker finish its step and save."""
        for child in self.children:
            child.send(signal=signal)
        for child in self.children:
            child.process.wait()

    def each(self, tasks: list[Message], meanwhile: Callable[[], None] = lambda: None) -> list[Message]:
        """Shares `tasks` out, and returns their results in order. One that kills its worker gives {"crash": why}."""
        waiting, doing, results = list(enumerate(tasks))[::-1], {}, {}

        def hand_out(number: int) -> None:
            if waiting:
                doing[number], task = waiting.pop()
                self.children[number].send(**task)

        for number in range(len(self.children)):
            hand_out(number)
        meanwhile()
        for number, message in self._messages():
            if number in doing and ("done" in message or "exit" in message):
                died = "exit" in message
                results[doing.pop(number)] = (
                    {"crash": f"its worker {ending(message['exit'])}"} if died else message["done"] or {}
                )
                hand_out(number)
            if not doing:
                break
        return [results[index] for index in range(len(tasks))]

    def work(
        self,
        folder: SweepFolder,
        launch: str,
        own: bool,
        fail: Callable[[str, str], bool],
        hear: Callable[[Message], None] = lambda message: None,
    ) -> None:
        """Runs trials until there are no more. `fail(worker, reason)` ends a dead worker's trial, if it had one."""

        def begin(number: int) -> None:
            task = {"sweep": str(folder.path), "worker": f"{launch}-{number}", "cores": self.cores_each, "own": own}
            self.children[number].send(do="work", **task)

        busy, idle_deaths = set(range(len(self.children))), 0
        for number in busy:
            begin(number)
        for number, message in self._messages(lambda: hear({})):
            if "exit" in message and number in busy:
                reason = f"its worker {ending(message['exit'])}"
                idle_deaths += not fail(f"{launch}-{number}", reason)
                if idle_deaths >= MOST_IDLE_DEATHS:
                    raise RunFailed(f"the sweep cannot go on: with no trial in hand, {reason}.")
                begin(number)
            elif "done" in message:
                busy.discard(number)
            hear(message)
            if not busy:
                break
