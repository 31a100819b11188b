"""Checkpoints: written safely, checked when read, and never unpickled beyond tensors and plain values."""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.errors import Mistake, listing
from trainkit.files import shown, write
from trainkit.runs.folder import RunFolder

Carry = Callable[[dict[str, Any], nn.Module], dict[str, Any]]  # brings stored weights to a model's form
START_ANEW = (
    "Put a good copy back; or start a new run from the best weights with init=RUN, "
    "or from the beginning with `--config-dir RUN --config-name config`."
)


def save(path: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save reports a full disk as a bare RuntimeError
    torch.save(checkpoint, buffer)
    write(path, buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load never looks at the checksums
                raise ValueError("a checksum is wrong")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError("it has no state_dict")
    except Exception as error:  # zipfile and the unpickler raise many kinds
        reason = "it holds more than tensors and plain values" if "Weights only" in str(error) else str(error)
        remedy = {
            "last.ckpt": START_ANEW,
            "best.ckpt": "`trainkit resume` on the run writes it again from last.ckpt.",
        }.get(path.name, "")
        raise Mistake(f"the checkpoint {shown(path)} is damaged: {reason.splitlines()[0]}. {remedy}") from None
    return checkpoint


def best(folder: RunFolder) -> dict[str, Any]:
    if not folder.best.exists():
        raise Mistake(f"{shown(folder.path)} has no best checkpoint yet. Continue it with `trainkit resume`.")
    return load(folder.best)


def without_masks(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """`weights` with torch's pruning made permanent, where it came from a callback and so `model` does not have it."""
    weights, own = dict(weights), model.state_dict()
    for name in (name for name in own if name not in weights and {f"{name}_orig", f"{name}_mask"} <= weights.keys()):
        weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def load_what_fits(members: Sequence[tuple[nn.Module, nn.Module]], source: RunFolder, carry: Carry) -> str:
    """Starts each model and its loss from its namesake in `source`, or else from the first one there."""
    stored, count = best(source), source.config.get("folds", 1)
    for number, (model, loss) in enumerate(members):
        prefix = f"members.{number % count}." * (count > 1)
        own = {name.removeprefix(prefix): v for name, v in stored["state_dict"].items() if name.startswith(prefix)}
        report = _load_what_fits(model, loss, stored | {"state_dict": carry(own, model)}, source)
    return "each member: " * (len(members) > 1) + report + "; its first member's" * (count > len(members))


def _load_what_fits(model: nn.Module, loss: nn.Module, stored: dict[str, Any], source: RunFolder) -> str:
    """Copies the weights that match by name and shape, and says which layers did not."""
    theirs = without_masks(stored["state_dict"], model) | {f"loss.{k}": v for k, v in stored.get("loss", {}).items()}
    ours = model.state_dict() | loss.state_dict(prefix="loss.")
    fitting = {
        name: value
        for name, value in theirs.items()
        if name in ours and getattr(value, "shape", None) == getattr(ours[name], "shape", None)
    }
    if not fitting:
        raise Mistake(
            f"init={shown(source.path)} has no layer that fits this model. Choose the same model as that run."
        )
    model.load_state_dict(fitting, strict=False)
    nn.ModuleDict({"loss": loss}).load_state_dict(fitting, strict=False)
    report = f"{len(fitting)} of {len(ours)} tensors from {shown(source.path)}"
    for verdict, names in (("did not fit, so start afresh", ours.keys()), ("not used", theirs.keys() - ours.keys())):
        if layers := sorted({name.rpartition(".")[0] or name for name in names if name not in fitting}):
            report += f"; {verdict}: {listing(layers)}"
    return report
