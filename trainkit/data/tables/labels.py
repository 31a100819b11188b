"""Which spellings are one label."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

BOOLEANS = dict.fromkeys(["true", "yes", "y", "t", "1"], "true")
BOOLEANS |= dict.fromkeys(["false", "no", "n", "f", "0"], "false")
THOUSANDS = r"-?[1-9]\d{0,2}([.,]\d{3})+"


def label_key(spelling: str, kind: str, exact: bool) -> str:
    """What is left of a label without its letters' case and width, a last full stop, or a spreadsheet's `.0`.

    An `exact` one keeps its case and its zeros.
    """
    # Not all of NFKC, which would take m² for m2.
    spelling = re.sub("[\uff01-\uff5e]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), spelling)
    whole = re.fullmatch(r"(-?\d+)[.,]0+", spelling)
    key = (
        whole[1] if whole and not exact and not re.fullmatch(THOUSANDS, spelling) else spelling.rstrip(".") or spelling
    )
    key = key if exact else key.casefold()
    return BOOLEANS.get(key, key) if kind == "boolean" else key


def label_style(spellings: Sequence[str]) -> tuple[str, bool]:
    """Whether labels are a `boolean` or a `category`, and whether they are exact codes, as AA, Aa and aa are."""
    cases, padded = defaultdict(set), Counter[str]()
    for key in {label_key(spelling, "category", True) for spelling in spellings}:
        plain = label_key(key, "category", False)
        padded[plain] += plain != key.casefold()
        cases[plain].add(key if plain == key.casefold() else plain)
    if _are_booleans(cases.keys()):
        return "boolean", False
    twins = [keys for keys in cases.values() if len(keys) > 1]
    short = all(len(re.sub(r"[\d#]", "", key)) <= 2 for key in cases) and not cases.keys() <= {"m", "f"}
    # No spreadsheet writes one number as both 250.0 and 250.00, but codes for diseases differ so.
    return "category", (short and bool(twins)) or any(map(_case_is_meant, twins)) or max(padded.values(), default=0) > 1


def _are_booleans(keys: Collection[str]) -> bool:
    """Each side may have several spellings only if they are words and their initials: T, N, Y and F are four labels."""
    sides = [[key for key in keys if BOOLEANS.get(key) == side] for side in ("true", "false")]
    return sum(map(len, sides)) == len(keys) and all(
        len(side) == 1 or (side and all(any(word.startswith(key) for word in side if word[1:]) for key in side))
        for side in sides
    )


def _case_is_meant(twins: set[str]) -> bool:
    """Nobody types mW for MW, or both AaBb and aaBb, by accident."""
    odd = [key for key in twins if re.search("[a-z][A-Z]", key)]
    return len(odd) > 1 or any(len(key) == 2 for key in odd)


def gaps_that_are_labels(counts: Mapping[str, int], gaps: Mapping[str, int]) -> list[str]:
    """Which of the usual codes for a gap are values here. `counts` are of the other labels."""
    lengths = {len(label) if re.fullmatch("[A-Z]+", label) else 0 for label in counts}
    # Among other codes, NA is North America or Namibia. Among words such as LOW and HIGH, only if it is as common.
    codes = bool(lengths) and lengths <= {2, 3, 4, 5} and not _are_booleans({label.lower() for label in counts})
    is_value = lengths == {2} or (codes and 2 * gaps.get("NA", 0) >= min(counts.values()))
    # Na is sodium and Nan a name: no program writes a gap so.
    return ["NA"] * is_value + [code for code in ("Na", "Nan") if code in gaps]


def _number(key: str) -> Decimal | None:
    key = key.replace(",", "") if "." not in key and re.fullmatch(THOUSANDS, key) else key
    return Decimal(key) if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?", key) else None


def by_value(key: str) -> tuple[int, Decimal, str]:
    """The missing level first, then numbers by size, then text."""
    number = _number(key)
    return (2 * bool(key), Decimal(0), key) if number is None else (1, number, key)


def find_levels(keys: Sequence[str], levels: Sequence[str], aliases: Mapping[str, str]) -> list[int]:
    """Each key's index, or -1. A number that was typed anew, as 2134 for 02134, finds the one level of its value."""
    index = {level: position for position, level in enumerate(levels)}
    numbers = numbered_levels(levels)

    def find(key: str) -> int:
        if key in index:
            return index[key]
        number = _number(key)
        return -1 if number is None else numbers.get(number, -1)

    return [find(key if key in index else aliases.get(key, key)) for key in keys]


def numbered_levels(levels: Sequence[str]) -> dict[Decimal, int]:
    numbers = [_number(level) for level in levels]
    counts = Counter(numbers)
    return {number: index for index, number in enumerate(numbers) if number is not None and counts[number] == 1}
