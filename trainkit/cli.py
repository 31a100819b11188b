"""The program: picks a command, and turns how it ends into a message and an exit status."""

import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from trainkit import streams
from trainkit.commands import COMMANDS
from trainkit.console import say
from trainkit.errors import Interrupted, Mistake, RunFailed, suggest
from trainkit.processes import ending_signals
from trainkit.startup import own_the_process


def run(arguments: Sequence[str]) -> int:
    with streams.tolerant() as lost:
        status = _dispatch(arguments)
        sys.stdout.flush()
        # A reader that has left, as in `trainkit predict ... | head`, has all that it wants.
        if lost and not status and not isinstance(lost[0], BrokenPipeError):
            say(f"error: cannot write to standard output: {lost[0].strerror}.")
            return RunFailed.status
        return status


def _dispatch(arguments: Sequence[str]) -> int:
    try:
        name, rest = "train", list(arguments)
        if rest and not rest[0].startswith(("-", "~")) and "=" not in "".join(rest[:1]) + "".join(rest[1:2])[:1]:
            name = rest.pop(0)
        if name not in COMMANDS:
            raise Mistake(f"'{name}' is neither a command nor KEY=VALUE. {suggest(name, COMMANDS)}")
        importlib.import_module(f"trainkit.commands.{name.replace('-', '_')}").main(rest)
    except (Mistake, RunFailed) as error:
        for problem in error.args:
            say(f"error: {problem}")
        for note in getattr(error, "__notes__", ()):
            say(note)
        return error.status
    except Interrupted as interrupted:
        return interrupted.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _terminate(number: int, frame: object) -> NoReturn:
    raise Interrupted(number)


def main() -> NoReturn:
    own_the_process()
    streams.fill_closed()
    for number in ending_signals():
        signal.signal(number, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
