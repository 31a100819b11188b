"""Keeps a run from changing the process around it, and the process from changing the run."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# Whose warnings are hidden. A library often blames its caller, hence trainkit and the standard modules.
LIBRARIES = r"(torch\w*|\w*lightning\w*|tensorboard|matplotlib|onnx\w*|trainkit|copyreg|contextlib)(\.|$)"
LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch.utilities.rank_zero", "torch.onnx", "matplotlib")


@contextmanager
def isolated() -> Iterator[None]:
    """Silences the libraries, and afterwards puts back every global setting and random state that a run touches."""
    with ExitStack() as undo:

        def assign(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=LIBRARIES)
        for logger in map(logging.getLogger, LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        undo.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
        )
        undo.enter_context(torch.enable_grad())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        undo.callback(
            _restore_determinism,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        )
        # The same seed gives the same weights, and precision=32 means all 32 bits.
        assign(torch.backends.cudnn, "deterministic", True)
        assign(torch.backends.cudnn, "benchmark", False)
        assign(torch.backends.cudnn, "allow_tf32", False)
        yield


def _restore_determinism(enabled: bool, warn_only: bool, workspace: str | None) -> None:
    """Undoes Trainer(deterministic=True)."""
    if (enabled, warn_only) != (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ):
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    if workspace is None:
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
