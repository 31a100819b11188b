"""torch's fused Adam, without the Python around it, which takes longer than a small model's update does."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as every_optimizer

PRIVATE = ("_foreach_add_", "_fused_adam_", "_fused_adamw_")
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def has_hooks(optimizer: Optimizer) -> bool:
    """Whether `step` does more than the update. On a torch that keeps its hooks elsewhere, it may."""
    own = (getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post"))
    shared = (getattr(every_optimizer, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post"))
    return any(own) or any(shared)


class DirectAdam:
    """Makes the same call that `optimizer.step()` ends in, on the optimizer's own state: the bits are the same."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.direct = all(hasattr(torch, name) for name in PRIVATE) and "decoupled_weight_decay" in optimizer.defaults
        self.ones: list[Tensor] = []  # adding a Python 1 would make a tensor of it for each parameter
        self.lists: list[Any] | None = None

    def __call__(self) -> None:
        optimizer = self.optimizer
        group = optimizer.param_groups[0]
        gradients = [parameter.grad for parameter in group["params"]]
        if self.lists is None:
            self.lists = self._gather()
        if self.lists is None or any(gradient is None for gradient in gradients):
            optimizer.step()
            return
        with torch.no_grad():
            torch._foreach_add_(self.lists[-1], self.ones)
            try:
                self._update(group, gradients, self.lists)
                return
            except TypeError:  # this torch takes other arguments
                for step in self.lists[-1]:
                    step -= 1
                self.direct, self.lists = False, None
        optimizer.step()

    @staticmethod
    def _update(group: dict[str, Any], gradients: list[Any], lists: list[Any]) -> None:
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
            group["params"],
            gradients,
            *lists,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    def forget(self) -> None:
        """For when the user's code may have changed a hook, the groups or the state."""
        self.lists = None

    def _gather(self) -> list[Any] | None:
        """The moments and step counts. None until a step has made them, or if one call is not the whole step."""
        optimizer, (group, *others) = self.optimizer, self.optimizer.param_groups
        states = [optimizer.state.get(parameter) for parameter in group["params"]]
        if not self.direct or others or not all(states) or has_hooks(optimizer):
            return None
        lists = [[state[name] for state in states if state and name in state] for name in (*MOMENTS, "step")]
        if len(self.ones) != len(states):
            self.ones = [torch.ones_like(step) for step in lists[-1]]
        return lists
