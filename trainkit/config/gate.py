"""The one way in for what a run or sweep folder holds. It may name code only if the user made it, or trusts it."""

import ast
import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from trainkit.config.sources import option_of
from trainkit.config.tree import COMPONENTS, Values, targets
from trainkit.errors import Mistake, listing
from trainkit.files import shown
from trainkit.runs import migration, trust
from trainkit.runs.folder import Folder

TORCH_MODULES = ("torch.nn", "torch.optim", "torch.optim.lr_scheduler")


class Untrusted(Mistake):
    def __init__(self, folder: Folder, foreign: Sequence[str]) -> None:
        super().__init__(
            f"{shown(folder.path)} was not made by you, or has been edited, and opening it would run "
            f"{listing(dict.fromkeys(foreign))}. Read its config and its code/, "
            "then add --trust (in Python, trust=True)."
        )


def admit(values: Values, folder: Folder, trusted: bool) -> Values:
    """A config from `folder`, fit to be validated or composed: a run's, a trial's, or any YAML file that lies there."""
    if not trusted and (foreign := foreign_targets(values)):
        if trust.is_own(folder):
            named = list(map(str, named_in(trust.what_runs(folder))))
            foreign = [target for target in foreign if target not in named and not _defines(folder.code, target)]
        if foreign:
            raise Untrusted(folder, foreign)
    return migration.config(values, folder)


def named_in(stored: Values) -> list[object]:
    """Every target in a config or a plan, where a swept key may be a `_target_` too."""
    space = stored.get("space")
    swept = [
        choice
        for key, values in (space.items() if isinstance(space, dict) else ())
        if key.endswith(("_target_", "collate")) and isinstance(values, dict)
        for choice in values.get("choices", ())
    ]
    return [*targets(stored), *swept]


def foreign_targets(values: Values) -> list[str]:
    """The targets that are neither trainkit's own nor torch's layers, losses and optimizers."""
    return [target for target in dict.fromkeys(map(str, named_in(values))) if not _is_built_in(target)]


def _is_built_in(target: str) -> bool:
    if any(option_of(group, target) for group in COMPONENTS):
        return True
    module, _, name = target.rpartition(".")
    if module not in TORCH_MODULES:  # nothing else is imported to be judged
        return False
    import torch

    kinds = torch.nn.Module, torch.Tensor, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    found = vars(importlib.import_module(module)).get(name)
    return isinstance(found, type) and issubclass(found, kinds) and found.__module__.startswith("torch.")


def _defines(code: Path, target: str) -> bool:
    """Whether `target` is a class or a function of the stored code itself, and not something that it imports."""
    *module, name = target.split(".")
    if not module or not all(map(str.isidentifier, module)):
        return False
    for file in (code.joinpath(*module).with_suffix(".py"), code.joinpath(*module, "__init__.py")):
        try:
            body = ast.parse(file.read_bytes()).body
        except (OSError, SyntaxError):
            continue
        return any(isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name for node in body)
    return False


def hidden_in_space(values: Values) -> bool:
    """Whether `sweep.space` could name code or a file. Its text is parsed later, so only the plainest is let by."""
    sweep = values.get("sweep")
    space = json.dumps(sweep.get("space") if isinstance(sweep, dict) else None, ensure_ascii=False, default=str)
    return bool(re.search(r"_target_|collate|experiment|hydra|[$@/\\]", space))
