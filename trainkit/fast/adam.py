"""torch's fused Adam, without the Python around it, which takes longer than a small model's update does."""

from typing import Any

import torch
from torch.optim import Optimizer


class DirectAdam:
    """Makes the same call that `optimizer.step()` ends in, on the optimizer's own state: the bits are the same."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.ones: list[torch.Tensor] = []  # adding a Python 1 would make a tensor of it for each parameter
        self.lists: list[Any] | None = None

    def __call__(self) -> None:
        group = self.optimizer.param_groups[0]
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        complete = all(gradient is not None for gradient in gradients)
        if self.lists is None or not complete:
            self.optimizer.step()  # the first step makes the state
            if complete:
                states = [self.optimizer.state[parameter] for parameter in parameters]
                names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
                self.ones = [torch.ones_like(state["step"]) for state in states]
                self.lists = [[state[name] for state in states if name in state] for name in names]
            return
        with torch.no_grad():
            torch._foreach_add_(self.lists[-1], self.ones)
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                parameters,
                gradients,
                *self.lists,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )
