"""Keeps a fused optimizer from the steps that it would get wrong. Only the user's own code can bring one about."""

from collections.abc import Callable

from torch.optim import Optimizer

from trainkit.engines.fast.adam import DirectAdam


def suits_fusing(optimizer: Optimizer) -> bool:
    """A fused update walks through memory, and pairs the wrong values if the layouts of its tensors differ."""
    for group in optimizer.param_groups:
        begun = set()  # fused SGD starts the momentum of all parameters at once, or of none
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = optimizer.state.get(parameter, {})
                moment = state.get("exp_avg", state.get("momentum_buffer"))
                begun.add(moment is not None)
                dense = not gradient.is_sparse and gradient.is_contiguous() and parameter.is_contiguous()
                if not dense or not (moment is None or moment.is_contiguous()):
                    return False
        if len(begun) > 1:
            return False
    return True


def where_it_suits(optimizer: Optimizer, fused_update: Callable[[], object], calm: set[bool]) -> Callable[[], object]:
    """A forward pass may add to `calm` whether it ran with no code of the user's since the one before."""
    suits = False

    def update() -> object:
        nonlocal suits
        if calm != {True} or not suits:
            suits = suits_fusing(optimizer)
            if isinstance(fused_update, DirectAdam):
                fused_update.forget()
        calm.clear()
        if suits:
            return fused_update()
        groups = [group for group in optimizer.param_groups if group["fused"]]
        for group in groups:
            group["fused"] = False
        try:
            return optimizer.step()
        finally:
            for group in groups:
                group["fused"] = True

    return update
