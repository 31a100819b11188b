import inspect
from collections.abc import Callable, Sequence

import torch
from torch import nn


def Sequential(in_shape: Sequence[int], out_features: int, layers: Sequence[Callable[..., nn.Module]]) -> nn.Sequential:
    """Builds an nn.Sequential from partial layers, giving each the input size that it still lacks.

    The last layer that lacks an output size gets `out_features`.

    >>> from functools import partial
    >>> Sequential((4,), 2, [partial(nn.Linear, out_features=8), nn.ReLU, nn.Linear])[2]
    Linear(in_features=8, out_features=2, bias=True)
    """
    signatures = [inspect.signature(layer).parameters for layer in layers]
    lacking = [{name for name, p in signature.items() if p.default is p.empty} for signature in signatures]
    outputs = {"out_features", "out_channels"}
    last = max((index for index, names in enumerate(lacking) if names & outputs), default=-1)
    model, x = nn.Sequential(), torch.zeros(2, *in_shape)
    for index, (layer, names) in enumerate(zip(layers, lacking)):
        kind = getattr(layer, "func", layer)
        where = f"layers[{index}] ({kind.__name__})"
        if "in_features" in names and x.ndim == 4:
            raise ValueError(f"{where} gets images of shape {tuple(x.shape[1:])}. Put torch.nn.Flatten before it")
        sizes = dict.fromkeys(["in_channels", "num_features", "num_channels"], x.shape[1])
        sizes |= dict.fromkeys(["in_features", "normalized_shape"], x.shape[-1])
        sizes |= dict.fromkeys(outputs if index == last else [], out_features)
        try:
            model.append(layer(**{name: size for name, size in sizes.items() if name in names}))
            with torch.no_grad():
                x = model[-1].eval()(x)
        except (RuntimeError, TypeError, ValueError) as error:
            if not kind.__module__.startswith("torch."):
                raise  # the user's own layer keeps its traceback
            raise ValueError(f"{where} does not fit its input {tuple(x.shape[1:])}: {error}") from None
    return model.train()
