"""Which device trains, and how ranks agree."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainkit.errors import Mistake

T = TypeVar("T")


def weight_dtype(precision: str) -> torch.dtype:
    return torch.float64 if precision == "64" else torch.float32


def autocast_dtype(precision: str) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "16": torch.float16}.get(precision)


def lacks(kind: str, precision: str) -> str | None:
    """Why a kind of device cannot train at this precision, if it cannot."""
    if kind == "gpu":
        return _look_for_gpu(precision)[1]
    if kind == "mps":
        if not torch.backends.mps.is_available():
            return "no Apple GPU is available"
        if precision == "64":
            return "MPS has no float64"
    return None


def idle_gpu(precision: str) -> str | None:
    """Why this machine's GPU cannot be used, if it has one."""
    present, trouble = _look_for_gpu(precision)
    return trouble if present else None


def _look_for_gpu(precision: str) -> tuple[bool, str | None]:
    """Whether there is a card, and what keeps torch from using it."""
    with warnings.catch_warnings(record=True, action="always") as warned:
        available = torch.cuda.is_available()
    assert warned is not None
    if not available and warned:  # torch says it only so, and only once in a process
        return True, _first_sentences(warned[0].message)
    if not available and torch.version.cuda is None and torch.version.hip is None:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return os.path.exists("/dev/nvidia0") and not hidden, "this torch is built without CUDA"
    if not available and not torch.cuda.device_count():  # counted without the driver's help
        return False, "no CUDA GPU is visible"
    if not available:
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return True, _first_sentences(error)
        return True, "CUDA cannot be started"
    if reason := _lacks_kernels():
        return True, reason
    emulated = precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return True, "this GPU has no bf16" if emulated else None


def _first_sentences(error: object) -> str:
    return ". ".join(str(error).strip().partition("\n")[0].split(". ")[:2]).rstrip(".")


def _lacks_kernels() -> str | None:
    """Machine code runs on later cards of its own generation, and PTX on any later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # ROCm names its cards in another way
        return None
    card = torch.cuda.get_device_capability()
    if any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    ):
        return None
    return (
        f"this torch has no kernels for its compute capability, {card[0]}.{card[1]}, "
        f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build of torch that has"
    )


def seed(device: torch.device, value: int) -> None:
    """The device's own generator, if it has one."""
    if device.type == "cuda":
        torch.cuda.init()  # there are no generators before it
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)


def choose(kind: str, precision: str, count: int = 1, index: int = 0) -> torch.device:
    if kind == "auto":
        candidates = ("gpu", "cpu") if count > 1 else ("gpu", "mps", "cpu")
        kind = next(candidate for candidate in candidates if not lacks(candidate, precision))
    if reason := lacks(kind, precision):
        raise Mistake(f"device={kind} cannot be used: {reason}. Use device=auto or device=cpu.")
    if kind == "gpu" and torch.cuda.device_count() == 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        count, index = 1, 0  # srun --gpus-per-task=1 shows each task its own GPU alone
    if kind == "gpu" and count > torch.cuda.device_count():
        raise Mistake(f"device.count={count}, but {torch.cuda.device_count()} GPUs are visible. Lower it.")
    if kind == "mps" and count > 1:
        raise Mistake("device=mps is a single device. Set device.count=1.")
    return torch.device("cuda", index) if kind == "gpu" else torch.device(kind)


def room_for_data(device: torch.device) -> int:
    """Bytes of it that may stay on the device."""
    return torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else 0


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@dataclass(frozen=True)
class Ranks:
    """This process among those that train one run. With one process, nothing here communicates."""

    rank: int = 0
    world: int = 1
    local: int = 0

    def largest(self, *values: int) -> list[int]:
        if self.world == 1:
            return list(values)
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.world > 1:
            dist.all_reduce(values)
            values /= self.world
        return values

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Gives every rank the first one's batch-norm statistics, since those are the ones that get saved."""
        for buffer in model.buffers() if self.world > 1 else ():
            dist.broadcast(buffer, 0)
