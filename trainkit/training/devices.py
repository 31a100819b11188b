"""Which device trains, and how ranks agree."""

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
        if not torch.cuda.is_available():
            return "this torch is built without CUDA" if torch.version.cuda is None else "no CUDA GPU is visible"
        if precision == "bf16" and not torch.cuda.is_bf16_supported():
            return "this GPU has no bf16"
    if kind == "mps":
        if not torch.backends.mps.is_available():
            return "no Apple GPU is available"
        if precision == "64":
            return "MPS has no float64"
    return None


def choose(kind: str, precision: str, count: int = 1, index: int = 0) -> torch.device:
    if kind == "auto":
        candidates = ("gpu", "cpu") if count > 1 else ("gpu", "mps", "cpu")
        kind = next(candidate for candidate in candidates if not lacks(candidate, precision))
    if reason := lacks(kind, precision):
        raise Mistake(f"device={kind} cannot be used: {reason}. Use device=auto or device=cpu.")
    if kind == "gpu" and count > torch.cuda.device_count():
        raise Mistake(f"device.count={count}, but {torch.cuda.device_count()} GPUs are visible. Lower it.")
    if kind == "mps" and count > 1:
        raise Mistake("device=mps is a single device. Set device.count=1.")
    return torch.device("cuda", index) if kind == "gpu" else torch.device(kind)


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
