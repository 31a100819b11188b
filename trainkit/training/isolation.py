"""Keeps a run from changing the process around it, and the process from changing the run."""

import logging
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

# How the warnings start that a user need not see. Any other is shown.
HARMLESS = (
    r"`isinstance\(treespec, LeafSpec\)`",  # Lightning, of itself
    r"The number of training batches \(\d+\) is smaller than the logging interval",  # its batches are chunks
    "Total length of `list` across ranks is zero",  # there is no validation split
    r"Found \d+ module\(s\) in eval mode",  # frozen parts keep their mode
    "(GPU|MPS|TPU) available but not used",  # the header names the device
    "The `srun` command is available on your system but is not used",
    r"Detected call of `lr_scheduler\.step\(\)` before",  # a resume replays the schedule
    "This instance was constructed with capturable=True",  # the steps before a CUDA graph
    "`broadcast_buffers` is deprecated",  # torch 2.11 has no other name for it
    r"The '\w+' does not have many workers",  # Lightning's advice on a user's own DataLoader
    "Checkpoint directory .* exists and is not empty",  # a user's ModelCheckpoint shares the run's
    "Synchronization debug mode is a prototype",
    "Attempting to run cuBLAS, but there was no current CUDA context",
    r"Glyph \d+ .* missing from",  # a class's name, in a picture
)
# Lightning's adverts are below its warnings. The other two warn of fonts, and of torchvision being absent.
LOGGERS = dict.fromkeys(
    ["pytorch_lightning", "lightning_fabric", "lightning.pytorch.utilities.rank_zero"], logging.WARNING
)
LOGGERS |= {"pytorch_lightning.callbacks": logging.INFO}  # what a callback was asked to print
LOGGERS |= dict.fromkeys(["torch.onnx", "matplotlib"], logging.ERROR)


@contextmanager
def isolated() -> Iterator[None]:
    """Quietens the libraries, and afterwards puts back every global setting and random state that a run touches."""
    with ExitStack() as undo:

        def assign(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "|".join(HARMLESS))
        assign(warnings, "showwarning", once_each(warnings.showwarning))
        for name, level in LOGGERS.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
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
        undo.enter_context(_without_tf32())
        yield


def once_each(show: Callable[..., object]) -> Callable[..., None]:
    """For `warnings.showwarning`. Python forgets what it has shown whenever any library touches the filters."""
    shown = set()

    def show_if_new(message: object, *where: Any, **options: Any) -> None:
        if (key := (str(message), *where[:3])) not in shown:
            shown.add(key)
            show(message, *where, **options)

    return show_if_new


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN has an old switch and new ones. torch still reads the old, and raises if they disagree."""
    cudnn: Any = torch.backends.cudnn
    before, allowed = [(part, part.fp32_precision) for part in (cudnn.conv, cudnn.rnn)], True
    with suppress(RuntimeError):
        allowed = cudnn.allow_tf32
    try:
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
    finally:
        cudnn.allow_tf32 = allowed
        for part, precision in before:
            if part.fp32_precision != precision:
                part.fp32_precision = precision


def _restore_determinism(enabled: bool, warn_only: bool, workspace: str | None) -> None:
    """Undoes Trainer(deterministic=True)."""
    if (enabled, warn_only) != (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ):
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    if workspace is None:
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
