"""From a `_target_` and its arguments to an object, checked against the signature first."""

import functools
import importlib
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainkit.config.modules import real_name
from trainkit.config.tree import Config, Values
from trainkit.errors import Mistake, Problems, nearest, suggest

HYDRA_WORDS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
LIBRARIES = (
    str(Path(__file__).parent.parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    "<frozen",
)


def locate(target: str, where: str) -> Any:
    """The object with this dotted name. An error inside the user's module keeps its traceback."""
    parts = real_name(str(target)).split(".")
    if len(parts) < 2 or not all(map(str.isidentifier, parts)):
        raise Mistake(f"'{target}' ({where}) is not a dotted name. For class Net in ./net.py, write net.Net.")
    found: Any = None
    for depth, part in enumerate(parts, 1):
        name = ".".join(parts[:depth])
        if depth > 1 and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            if depth == 1:
                close = nearest(part, [path.stem for path in Path.cwd().glob("*.py")] + ["torch"])
                advice = f"Did you mean '{close}'?" if close else "Run from the folder that has it, or install it."
                raise Mistake(f"cannot find '{target}' ({where}): there is no {part}.py here. {advice}") from None
            public = [known for known in dir(found) if not known.startswith("_")]
            owner = ".".join(parts[: depth - 1])
            raise Mistake(
                f"cannot find '{target}' ({where}): {owner} has no '{part}'. {suggest(part, public)}"
            ) from None
    if not callable(found):
        raise Mistake(f"'{target}' ({where}) is not a class or a function.")
    return found


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # written in C
        return None


def check(config: Config, key: str, node: Any, supplied: Collection[str] | None = ()) -> list[str]:
    """Every problem with the targets in `node` and their arguments.

    `supplied` names what trainkit passes in itself. With None, any argument may be left for later.
    """
    problems = Problems()
    if isinstance(node, list):
        return [
            problem for index, item in enumerate(node) for problem in check(config, f"{key}.{index}", item, supplied)
        ]
    if not isinstance(node, dict):
        return problems
    arguments = {name: value for name, value in node.items() if name not in HYDRA_WORDS}
    for name, value in arguments.items():
        problems += check(config, f"{key}.{name}", value, None if is_layer_list(node, name) else ())
    if "_target_" not in node:
        return problems
    with problems.collect():
        target = node["_target_"]
        taken = parameters(locate(target, f"{key}._target_"))
        if taken is None:
            return problems
        named = {name: p for name, p in taken.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if not any(p.kind == p.VAR_KEYWORD for p in taken.values()):
            for name in arguments:
                if name not in named:
                    advice = suggest(name, named) if named else "It takes none."
                    problems.append(
                        f"{target} takes no '{name}' ({key}.{name}, {config.origin(f'{key}.{name}')}). {advice}"
                    )
        if supplied is not None and not node.get("_partial_") and "_args_" not in node:
            for name, parameter in named.items():
                if parameter.default is parameter.empty and name not in arguments and name not in supplied:
                    problems.append(f"{target} needs '{name}'. Set {key}.{name}.")
    return problems


def check_callable(config: Config, key: str, node: Values, arguments: int, offers: Collection[str]) -> list[str]:
    """For what `as_callable` takes, which is then called with this many `arguments`."""
    try:
        first = _called_directly(node)
    except Mistake:
        first = []
    if first and len(first) < arguments:
        return [f"{node['_target_']} ({key}) must take {arguments} arguments before those that the config sets."]
    return check(config, key, node, [*first[:arguments], *offers])


def _called_directly(node: Values) -> list[str]:
    """The parameters that the config leaves open, if the target is itself what is called and not what makes that."""
    found = locate(node["_target_"], "_target_")
    taken = {} if inspect.isclass(found) or "_args_" in node else parameters(found) or {}
    free = [name for name, p in taken.items() if name not in node and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return free if any(taken[name].default is inspect.Parameter.empty for name in free) else []


def as_callable(node: Values, offers: Values | None = None) -> Any:
    """A function with the config's keywords; or the object that a class or a function with no other need gives."""
    direct = set(_called_directly(node)[:1]) - set(offers or ())
    return instantiate(node | {"_partial_": True} if direct else node, offers)


def is_layer_list(node: Values, name: str) -> bool:
    """The layers of a `sequential` are built later, when their input sizes are known."""
    return name == "layers" and node.get("_target_") == "trainkit.models.Sequential"


def factory(node: Values, offers: Values | None = None) -> "functools.partial[Any]":
    """The target with its arguments, and with those of `offers` that it asks for and that the config leaves unset."""
    function = locate(node["_target_"], "_target_")
    arguments = {
        name: [factory(layer) for layer in value] if is_layer_list(node, name) else instantiate(value)
        for name, value in node.items()
        if name not in HYDRA_WORDS
    }
    positional = instantiate(node.get("_args_", []))
    asked = list(parameters(function) or {})[len(positional) :]
    arguments |= {
        name: value for name, value in (offers or {}).items() if name in asked and arguments.get(name) is None
    }
    return functools.partial(function, *positional, **arguments)


def instantiate(node: Any, offers: Values | None = None) -> Any:
    if isinstance(node, list):
        return [instantiate(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: instantiate(value) for name, value in node.items()}
    return factory(node, offers) if node.get("_partial_") else factory(node, offers)()


@contextmanager
def refusals(what: str) -> Iterator[None]:
    """A library that refuses its arguments has found a mistake. An error in the user's own code stays as it is."""
    try:
        yield
    except Mistake:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if (
            isinstance(error, MemoryError)
            or "memory" in str(error)
            or not all(f.filename.startswith(LIBRARIES) for f in frames)
        ):
            raise
        raise Mistake(f"{what}: {str(error).strip().rstrip('.') or type(error).__name__}.") from None
