"""${...} in a config: filling it in, and keeping stored text from being taken for it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError
from omegaconf.resolvers import oc

from trainkit.config.tree import map_text


def escaped(node: Any) -> Any:
    """Stored values are final: a ${ in one is text. Backslashes before it would escape the escape, so they double."""
    return map_text(node, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def without_calls(node: Any) -> Any:
    """A ${key} keeps its meaning, but a value that calls a resolver, such as ${oc.env:NAME}, becomes text."""
    return map_text(node, lambda text: escaped(text) if calls(text) else text)


def calls(node: Any) -> list[str]:
    """The names of the resolvers that `node` calls. OmegaConf's parser finds them, so no spelling can hide one."""
    found: list[str] = []

    def visit(tree: Any) -> None:
        if isinstance(tree, grammar_parser.OmegaConfGrammarParser.InterpolationResolverContext):
            found.append(tree.resolverName().getText())
        for child in getattr(tree, "children", None) or ():
            visit(child)

    def read(text: str) -> str:
        try:
            if "${" in text:
                visit(grammar_parser.parse(text))
        except GrammarParseError:
            pass  # it cannot be resolved either, and resolving says so
        return text

    map_text(node, read)
    return found


@contextmanager
def environment(recorded: dict[str, str | None], live: bool) -> Iterator[None]:
    """Has ${oc.env:NAME} read from `recorded`. If `live`, a name that is not there yet is added from this process."""

    def env(name: str, *default: Any) -> str | None:
        if live:
            recorded.setdefault(name, os.environ.get(name))
        if recorded.get(name) is not None:
            return str(recorded[name])
        if not default:
            where = "is not set" if live else "is not stored in the sweep, which may not read yours"
            raise LookupError(f"the environment variable {name} {where}")
        return None if default[0] is None else str(default[0])

    def register(resolver: Callable[..., Any]) -> None:
        OmegaConf.register_new_resolver("oc.env", resolver, replace=True)

    register(env)
    try:
        yield
    finally:
        register(oc.env)
