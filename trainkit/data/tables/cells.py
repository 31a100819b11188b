"""One column's cells read as numbers or as labels, however people spell them."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.tables.sheet import tidy

SAMPLE = 2000
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "<na>")
MISSING = sorted({"".join(case) for word in _MISSING for case in itertools.product(*zip(word, word.upper()))})
BOOLEANS = dict.fromkeys(["true", "yes", "y", "t", "1"], "true") | dict.fromkeys(
    ["false", "no", "n", "f", "0"], "false"
)
DECORATION = r"[$€£¥₹]\s*|\s*[%$€£¥₹]$|^'"  # the apostrophe is how a spreadsheet marks a number as text


def _number_pattern(mark: str, other: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{other} '’\x{{a0}}\x{{202f}}]\d{{2,3}})*[{other} '’\x{{a0}}\x{{202f}}]\d{{3}}"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


@dataclass
class Labels:
    codes: np.ndarray  # an index into `spellings` for each row; -1 where the cell is missing
    spellings: list[str]


def to_numpy(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def _undecorated(text: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.replace_substring_regex(text, DECORATION, "")
    return pc.replace_substring_regex(text, r"^\((.*)\)$|^−(.*)$", r"-\1\2")


def _floats(text: pa.ChunkedArray) -> np.ndarray | None:
    """The quick way, for a column of plain numbers."""
    with suppress(pa.ArrowInvalid):
        text[:20].cast(pa.float64())  # a cast that fails is slow, so fail early
        return to_numpy(text.cast(pa.float64()))
    return None


class Cells:
    def __init__(self, column: pa.ChunkedArray, missing: Sequence[str]) -> None:
        self.column, self.missing = column, [tidy(code) for code in missing]
        self.typed = not pa.types.is_string(column.type)

    def text(self, column: pa.ChunkedArray | None = None, keep_na: bool = False) -> pa.ChunkedArray:
        """Trimmed, and null where missing."""
        text = pc.utf8_trim_whitespace((self.column if column is None else column).cast(pa.string()))
        spellings = [spell(code) for code in self.missing for spell in (str, str.lower, str.upper, str.title)]
        codes = [code for code in MISSING if not (keep_na and code == "NA")] + spellings
        return pc.if_else(pc.is_in(text, pa.array(codes)), None, text)

    @cached_property
    def sample(self) -> pa.ChunkedArray:
        """Cells that are not missing, from all over the column."""

        def spread(column: pa.ChunkedArray) -> pa.ChunkedArray:
            if len(column) <= SAMPLE:
                return column
            # Stretches, because picking single rows makes Arrow join the whole column first.
            starts = np.linspace(0, len(column) - SAMPLE // 20, 20, dtype=int)
            return pa.chunked_array([part for start in starts for part in column.slice(start, SAMPLE // 20).chunks])

        sample = self.text(spread(self.column)).drop_null()
        return sample if len(sample) >= SAMPLE // 10 else spread(self.text().drop_null())

    @cached_property
    def readable(self) -> dict[str, np.ndarray]:
        """Which of the sample's cells are numbers under each decimal mark."""
        text = _undecorated(self.sample)
        return {mark: to_numpy(pc.match_substring_regex(text, pattern)) for mark, pattern in PATTERNS.items()}

    @property
    def mark(self) -> str | None:
        """The decimal mark, if this column alone shows it."""
        lead = int(self.readable["point"].sum()) - int(self.readable["comma"].sum())
        return "point" if lead > 0 or self.typed else "comma" if lead < 0 else None

    def numbers(self, mark: str) -> tuple[np.ndarray, np.ndarray]:
        """The values, NaN where missing; and the rows whose cells are neither numbers nor missing."""
        unreadable = np.zeros(len(self.column), bool)
        if self.typed:
            values = to_numpy(self.column.cast(pa.float64(), safe=False))
        elif mark == "comma" or (values := _floats(self.column)) is None:  # type: ignore[assignment]
            text, point = self.text(), "." if mark == "point" else ","
            plain = text if mark == "point" else pc.replace_substring(pc.replace_substring(text, ".", "x"), ",", ".")
            if (values := _floats(plain)) is None:  # type: ignore[assignment]
                text = _undecorated(text)
                readable = pc.match_substring_regex(text, PATTERNS[mark])
                unreadable = to_numpy(pc.invert(readable).fill_null(False))
                digits = pc.replace_substring_regex(pc.if_else(readable, text, None), rf"[^-+\deE{point}]", "")
                values = to_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
        for code in self.missing:
            with suppress(ValueError):
                values = np.where(values == float(code.replace(",", ".")), np.nan, values)
        return values, np.flatnonzero(unreadable | np.isinf(values))

    @cached_property
    def na_is_a_value(self) -> bool:
        """Among other codes of two capitals, NA is North America or Namibia."""
        others = pc.unique(self.sample).to_pylist()
        return bool(others) and all(re.fullmatch("[A-Z]{2}", other) for other in others)

    def distinct(self, keep_na: bool = False) -> tuple[np.ndarray, pa.Array]:
        """Each row's index into the distinct texts, or -1; and those texts."""
        raw = self.column.cast(pa.string()).dictionary_encode().combine_chunks()
        clean = self.text(raw.dictionary, keep_na).dictionary_encode()  # far fewer cells to trim
        return to_numpy(clean.indices.take(raw.indices).fill_null(-1)), clean.dictionary

    def labels(self, keep_na: bool) -> Labels:
        codes, texts = self.distinct(keep_na)
        return Labels(codes, [tidy(text) for text in texts.to_pylist()])


def label_key(spelling: str, kind: str, exact: bool) -> str:
    """What is left of a label without its letters' case and width, a last full stop, or a spreadsheet's `.0`."""
    # Not all of NFKC, which would take m² for m2.
    spelling = re.sub("[\uff01-\uff5e]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), spelling)
    key = re.sub(r"^(-?\d+)[.,]0+$", r"\1", spelling).rstrip(".") or spelling
    key = key if exact else key.casefold()
    return BOOLEANS.get(key, key) if kind == "boolean" else key


def label_style(spellings: Sequence[str]) -> tuple[str, bool]:
    """Whether labels are a `boolean` or a `category`, and whether letter case tells them apart, as in AA, Aa and aa."""
    folded = {label_key(spelling, "category", False) for spelling in spellings}
    if folded <= set(BOOLEANS) and len({BOOLEANS[key] for key in folded}) == 2:
        return "boolean", False
    collide = len({label_key(spelling, "category", True) for spelling in spellings}) > len(folded)
    return "category", collide and max(map(len, folded)) <= 2 and not folded <= {"m", "f"}
