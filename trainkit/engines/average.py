"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn

STATISTICS = ("running_mean", "running_var")  # other buffers are counters or constants, and may hold infinity


class Average:
    """After n steps, the weights of step k count in proportion to decay ** (n - k).

    The shares always add up to 1 over the steps taken, so the untrained weights never linger in a short run.
    """

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.module, self.decay = module, decay
        self.values = {name: tensor.detach().clone() for name, tensor in self.live().items()}

    def live(self) -> dict[str, Tensor]:
        buffers = ((name, buffer) for name, buffer in self.module.named_buffers() if name.endswith(STATISTICS))
        return dict([*self.module.named_parameters(), *buffers])

    @torch.no_grad()
    def update(self, steps: int) -> None:
        live = self.live()
        share = (1 - self.decay) / (1 - self.decay**steps)
        for name, value in self.values.items():
            value.lerp_(live[name], share)

    @torch.no_grad()
    def swap(self) -> None:
        """In place, since compiled steps and graphs hold on to the tensors."""
        for name, tensor in self.live().items():
            held = tensor.clone()
            tensor.copy_(self.values[name])
            self.values[name].copy_(held)
