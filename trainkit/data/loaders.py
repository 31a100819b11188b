"""A LightningDataModule or DataLoaders, which go to the user's own LightningModule as they are."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.fields import Anything, Unread
from trainkit.data.rows import fingerprint
from trainkit.data.splits import SPLIT_NAMES
from trainkit.errors import Mistake


def is_loaders(found: Any) -> bool:
    parts = found.values() if isinstance(found, Mapping) else found[:3] if isinstance(found, tuple | list) else [found]
    return hasattr(found, "train_dataloader") or any(isinstance(part, DataLoader) for part in parts)


def from_loaders(name: str, found: Any) -> Data:
    """`found` has Lightning's dataloader hooks; or is a DataLoader, or several by name or in order of their splits."""
    if isinstance(found, DataLoader | tuple | list):
        found = dict(zip(("train", "val", "test", ""), [found] if isinstance(found, DataLoader) else found))
    if isinstance(found, Mapping):
        found = {SPLIT_NAMES.get(key): loader for key, loader in found.items()}
        if None in found or "train" not in found:
            raise Mistake(f"{name} must give DataLoaders named train, val and test, or in that order.")
    description = Description("loaders", Anything([], "", untouched=True), Unread())
    return Data(name, description, {}, fingerprint(name), loaders=found)
