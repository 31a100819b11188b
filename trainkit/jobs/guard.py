"""What every job that runs a user's code is wrapped in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.errors import RunFailed
from trainkit.training.isolation import isolated


@contextmanager
def guarded(config: Config) -> Iterator[UserCode]:
    with isolated(), explained(), UserCode(config).importable() as code:
        yield code


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # it would end an unfinished run with no word, and perhaps with status 0
        raise RunFailed(f"the run's code called sys.exit({error.code!r}).") from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
        ):
            raise
        raise RunFailed(
            "out of memory. Lower batch_size, and raise accumulate to keep the same effective batch. "
            "Or use a smaller model."
        ) from None
