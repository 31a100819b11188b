"""Tensors inside tuples, lists and dicts."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def mapped(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = torch.is_tensor) -> Any:
    if is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        found = copy.copy(value) if isinstance(value, MutableMapping) else {}
        found.update({key: mapped(item, change, is_leaf) for key, item in value.items()})
        return found
    if isinstance(value, tuple | list):
        items = [mapped(item, change, is_leaf) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def leaves(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [leaf for part in parts for leaf in leaves(part)]


def moved(value: Any, device: torch.device) -> Any:
    """A batch's own `to` knows best: a packed sequence keeps a part of itself on the CPU."""
    return mapped(value, lambda leaf: leaf.to(device), lambda part: hasattr(part, "to"))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and value.is_cpu and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.detach().numpy(),)
        return NotImplemented


def packed(value: Any) -> bytes:
    """Pickled, with tensors as arrays. torch's own way takes longer, and stores all that a view is cut from."""
    buffer = io.BytesIO()
    _Pickler(buffer, 4).dump(value)
    return buffer.getvalue()
