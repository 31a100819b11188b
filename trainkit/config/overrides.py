"""KEY=VALUE arguments: Hydra's grammar, except that paths and column names work as the shell delivers them."""

import csv
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.grammar.grammar_functions import Glob
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainkit.config.sources import TEXT_KEYS
from trainkit.config.tree import COMMAND_LINE, Values, merge
from trainkit.errors import Mistake

MAX_CHOICES = 100_000
SWEEP_CALL = re.compile(r"(choice|range|interval|tag|glob|sort|shuffle|int|float)\(.*\)")


@dataclass
class Override:
    key: str
    value: Any = None
    prefix: str = ""  # +, ++ or ~
    # For a swept key: {"choices": [...]} (with "ordered" for a range), or {"low", "high", "log"}, or {"glob": ...}.
    space: dict[str, Any] | None = None
    origin: str = COMMAND_LINE

    @property
    def path(self) -> list[str]:
        # A column's name may have dots in it.
        return self.key.split(".", 2 if self.key.startswith("data.types.") else -1)


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse(argument: str, sweeping: bool = False, origin: str = COMMAND_LINE) -> Override:
    match = re.fullmatch(r"(\+\+|\+|~)?([^=]+)(?:=(.*))?", argument, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise Mistake(f"'{argument}' is not KEY=VALUE. Write it with no spaces around the =, as in epochs=3.")
    override, text = Override(match[2], prefix=match[1] or "", origin=origin), match[3]
    if text is None:
        return override
    if override.key.removeprefix("data.") in TEXT_KEYS or override.key == "experiment":
        if sweeping and "," in text.strip(",") and not text.startswith(("[", "'", '"')) and not Path(text).exists():
            override.space = {"choices": _names(re.sub(r"^choice\((.*)\)$", r"\1", text))}
        else:
            override.value = _text(text)
        return override
    try:
        parsed = _parser().parse_override(f"key={text}")
    except HydraException as error:
        if text.startswith(("[", "{")) or SWEEP_CALL.match(text):
            raise Mistake(f"cannot read '{argument}' ({origin}): {str(error).splitlines()[0]}") from None
        override.value = text
        return override
    if parsed.is_sweep_override():
        override.space = _space(parsed, argument)
    else:
        override.value = parsed.value()
    return override


def _text(text: str) -> str | list[str] | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith("[") and text.endswith("]") and not Path(text).exists():
        return _names(text[1:-1])
    return None if text in ("null", "") else text


def _names(text: str) -> list[str]:
    quote = "'" if re.search(r"(^|,)\s*'", text) else '"'
    return [name.strip() for name in next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])]


def _space(parsed: types.Override, argument: str) -> dict[str, Any]:
    sweep = parsed.value()
    if isinstance(sweep, Glob):
        return {"glob": sweep}
    if isinstance(sweep, types.IntervalSweep):
        assert sweep.start is not None and sweep.end is not None
        if sweep.start >= sweep.end or ("log" in sweep.tags and sweep.start <= 0):
            raise Mistake(f"'{argument}': an interval must rise, and a log one must lie above 0.")
        return {"low": sweep.start, "high": sweep.end, "log": "log" in sweep.tags}
    ranged = isinstance(sweep, types.RangeSweep)
    if ranged and (not sweep.step or (sweep.stop - sweep.start) / sweep.step > MAX_CHOICES):  # type: ignore[union-attr, operator]
        raise Mistake(f"'{argument}': a range needs a step, and may have at most {MAX_CHOICES:,} values.")
    choices = [types.Override._convert_value(choice) for choice in parsed.sweep_iterator()]
    if not choices:
        raise Mistake(f"'{argument}' has no values.")
    return {"choices": choices, "ordered": ranged}


def apply(values: Values, override: Override) -> None:
    """Sets, adds or deletes a value. Whether a new key may exist is for validation to say."""
    *parents, last = override.path
    node: Any = values
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[_index(node, part)]
        index = _index(node, last)
        if override.prefix == "~":
            del node[index]
        else:
            node[index] = merge(node.get(index) if isinstance(node, dict) else None, override.value)
    except (KeyError, IndexError, TypeError, ValueError):
        raise Mistake(
            f"there is no '{override.key}' to change ({override.origin}). `--cfg job` shows the keys."
        ) from None


def _index(node: Any, part: str) -> Any:
    if not isinstance(node, dict | list):
        raise TypeError
    return int(part) if isinstance(node, list) else part
