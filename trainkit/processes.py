"""Signals, and child processes that never outlive their parent."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

Message = dict[str, Any]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ending_signals() -> list[signal.Signals]:
    """Those that end a run politely, besides Ctrl-C. Under nohup, SIGHUP stays ignored."""
    return [signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]


class Stop:
    """A request to stop, which the training loop honours between two steps."""

    def __init__(self) -> None:
        self.signal = 0

    def _handle(self, number: int, frame: object) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number

    @contextmanager
    def on_signals(self) -> Iterator["Stop"]:
        """The first Ctrl-C, SIGTERM or SIGHUP asks to stop. A second Ctrl-C does not wait."""
        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, *ending_signals()) if main}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def die_with(parent: int) -> None:
    """Ends this process as soon as `parent` is gone, also after kill -9."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Child:
    """Runs `python -m module`, and trades JSON lines with it.

    What it sends goes into `inbox` as (child, message), and its end as (child, {"exit": status}).
    """

    def __init__(self, module: str, inbox: "queue.Queue[tuple[Child, Message]]", env: Mapping[str, str] = {}) -> None:
        read, write = os.pipe()
        # It imports from where the parent does. Ctrl-C reaches the parent alone, which decides what its children do.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), str(write)],
            stdin=subprocess.PIPE,
            pass_fds=[write],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **env},
            start_new_session=True,
        )
        os.close(write)

        def listen() -> None:
            with open(read) as pipe:
                for line in pipe:
                    with suppress(ValueError):  # a line that a kill cut short
                        inbox.put((self, json.loads(line)))
            inbox.put((self, {"exit": self.process.wait()}))

        threading.Thread(target=listen, daemon=True).start()

    def send(self, **message: Any) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # the inbox reports its end
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(BrokenPipeError):
            assert self.process.stdin
            self.process.stdin.close()


class Parent:
    """A `Child`'s own end of the line."""

    def __init__(self) -> None:
        die_with(int(sys.argv[1]))
        self.pipe = os.fdopen(int(sys.argv[2]), "w", buffering=1)
        os.set_inheritable(self.pipe.fileno(), False)

    def __iter__(self) -> Iterator[Message]:
        # Not sys.stdin: a forked loader process closes that, and would wait forever for its reader's lock.
        return map(json.loads, os.fdopen(os.dup(0)))

    def send(self, **message: Any) -> None:
        try:
            self.pipe.write(json.dumps(message) + "\n")
        except BrokenPipeError:  # the parent has just died, and `die_with` has yet to notice
            os._exit(1)


def ending(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
