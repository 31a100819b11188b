"""Standard output and standard error, which may be closed, fill up or hang up while the work goes on."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any


class Tolerant:
    """A stream that drops what it cannot write, and adds the reason to `errors` if it is the first."""

    def __init__(self, stream: Any, errors: list[OSError]) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__dict__.get("_stream"), name)
        return Tolerant(found, self._errors) if name == "buffer" else found

    def write(self, data: Any) -> int:
        self._attempt(self._stream.write, data)
        return len(data)

    def writelines(self, lines: Any) -> None:
        self._attempt(self._stream.writelines, lines)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self._errors[:] = self._errors or [error]
            with suppress(OSError):
                self._drain()

    def _drain(self) -> None:
        """Empties the buffer into nothing. Python would try it again at exit, and then exit with status 120."""
        number = self._stream.fileno()
        with open(os.dup(number), "wb") as original, open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), number)
            try:
                self._stream.flush()
            finally:
                os.dup2(original.fileno(), number)


@contextmanager
def tolerant() -> Iterator[list[OSError]]:
    """No print inside can fail, whoever makes it. Yields the list that gets standard output's error, if it has one."""

    def wrap(stream: Any, errors: list[OSError]) -> Any:
        # Unwrapped first, so that an outer `tolerant` does not hear of what is lost in this one.
        return stream and Tolerant(stream._stream if isinstance(stream, Tolerant) else stream, errors)

    lost: list[OSError] = []
    with redirect_stdout(wrap(sys.stdout, lost)) as out, redirect_stderr(wrap(sys.stderr, [])) as err:
        try:
            yield lost
        finally:
            for stream in filter(None, (out, err)):
                stream.flush()


def fill_closed() -> None:
    """After `>&-`, the next file to be opened would take the stream's number, and so get what is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)  # read-only: a write must still count as lost
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
