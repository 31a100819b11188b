"""Spares the garbage collector the million objects of torch and Lightning. They are a fifth of a short run's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_process_is_ours = False


def own_the_process() -> None:
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def slow_imports() -> Iterator[None]:
    """No collection runs inside. In trainkit's own processes no later one, not even at exit, visits what was made."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _process_is_ours:
            gc.freeze()
        if enabled:
            gc.enable()
