"""The ways in which a command ends badly, each with its exit status."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class Mistake(Exception):
    """Something that the user can fix. Each argument is one problem: what, where, and what to do."""

    status = 2

    def __str__(self) -> str:
        return "\n".join(self.args)


class RunFailed(Exception):
    """Work that started well and could not go on."""

    status = 1


class Diverged(RunFailed):
    """A loss or a weight stopped being finite."""


class Interrupted(BaseException):
    """A signal stopped the work. Not an Exception, so that a script's retry loop lets it through."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal
        self.status = 128 + signal


class Problems(list[str]):
    """Collects mistakes, so that a stage of validation reports all of them together."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.extend(mistake.args)

    def report(self) -> None:
        if self:
            raise Mistake(*dict.fromkeys(self))


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), folded, n=1, cutoff=cutoff)
    return folded[close[0]] if close else None


def listing(names: Iterable[object], most: int = 12) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    known = list(known)
    close = nearest(word, known)
    return f"Did you mean '{close}'?" if close else f"Choose from: {listing(known)}."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        from importlib.metadata import requires

        # Naming the packages works however trainkit itself was installed.
        needed = [line.split(";")[0].strip() for line in requires("trainkit") or [] if extra in line.partition(";")[2]]
        packages = " ".join(f"'{package}'" for package in needed)
        raise Mistake(f"this needs trainkit's '{extra}' extra. Install it with: pip install {packages}") from None
