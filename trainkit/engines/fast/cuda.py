"""What a graphed step asks of CUDA itself. The tests put a stand-in here, since they have no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

Replay = Callable[[], object]


@dataclass
class Cuda:
    device: torch.device

    def capture(self, work: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                loss = work()
        finally:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
        return graph.replay, loss

    @contextmanager
    def no_waiting(self) -> Iterator[None]:
        """An operation that waits for the GPU raises. In a capture it would fail, and may leave CUDA unusable."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def measure(self, work: Callable[[], Tensor]) -> tuple[Tensor, int, int]:
        """Its result; the bytes that it works in, which a graph of it would keep for good; and the bytes to be had."""
        torch.cuda.empty_cache()
        before, free = torch.cuda.memory_reserved(self.device), torch.cuda.mem_get_info(self.device)[0]
        return work(), torch.cuda.memory_reserved(self.device) - before, free
