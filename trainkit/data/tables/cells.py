"""One column's cells read as numbers or as text, however people spell them."""

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.tables.sheet import tidy

SAMPLE = 2000
GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>"}
GAP_SPELLINGS = sorted({"".join(case) for word in GAPS for case in itertools.product(*zip(word, word.upper()))})
DECORATION = r"[$€£¥₹]\s*|\s*[%$€£¥₹]$|^'"  # the apostrophe is how a spreadsheet marks a number as text
DURATION = r"^(?P<d>-?\d+) days?,? \+?(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?)$"  # as pandas writes one
SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def _number_pattern(mark: str, other: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{other} '’\x{{a0}}\x{{202f}}]\d{{2,3}})*[{other} '’\x{{a0}}\x{{202f}}]\d{{3}}"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


def to_numpy(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def gap_texts(missing: Sequence[str], kept: Collection[str] = ()) -> list[str]:
    """Every spelling of a gap: the usual ones that are not `kept` as values, and the user's `missing`."""
    own = {spell(tidy(code)) for code in missing for spell in (str, str.lower, str.upper, str.title)}
    return [code for code in GAP_SPELLINGS if code not in kept] + sorted(own)


def gap_numbers(missing: Sequence[str]) -> list[float]:
    numbers = []
    for code in missing:
        with suppress(ValueError):
            numbers.append(float(code.replace(",", ".")))
    return numbers


def is_whole(values: np.ndarray) -> bool:
    return all(bool((np.isnan(part) | (part == np.rint(part))).all()) for part in (values[:100], values))


def _undecorated(text: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.replace_substring_regex(text, DECORATION, "")
    return pc.replace_substring_regex(text, r"^\((.*)\)$|^−(.*)$|^(.*\d[.,]\d+)-$", r"-\1\2\3")


def _durations(text: pa.ChunkedArray) -> np.ndarray:
    """In seconds, or NaN."""
    parts = pc.extract_regex(text, DURATION)
    seconds = [to_numpy(pc.struct_field(parts, name).cast(pa.float64())) * size for name, size in SECONDS.items()]
    return np.sum(seconds, 0)


def _floats(text: pa.ChunkedArray) -> np.ndarray | None:
    """The quick way, for a column of plain numbers."""
    with suppress(pa.ArrowInvalid):
        text[:20].cast(pa.float64())  # a cast that fails is slow, so fail early
        return to_numpy(text.cast(pa.float64()))
    return None


class Cells:
    def __init__(self, column: pa.ChunkedArray, missing: Sequence[str]) -> None:
        self.column, self.missing = column, missing
        self.typed = not pa.types.is_string(column.type)

    def text(self, column: pa.ChunkedArray | None = None, kept: Collection[str] = ()) -> pa.ChunkedArray:
        """Trimmed, and null where missing."""
        text = pc.utf8_trim_whitespace((self.column if column is None else column).cast(pa.string()))
        return pc.if_else(pc.is_in(text, pa.array(gap_texts(self.missing, kept))), None, text)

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
        return {mark: to_numpy(pc.match_substring_regex(text, f"{form}|{DURATION}")) for mark, form in PATTERNS.items()}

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
                digits = pc.replace_substring_regex(pc.if_else(readable, text, None), rf"[^-+\deE{point}]", "")
                values = to_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
                values = np.fmin(values, _durations(text)) if not pc.all(readable).as_py() else values
                unreadable = np.isnan(values) & to_numpy(text.is_valid())
        for code in gap_numbers(self.missing):
            values = np.where(values == code, np.nan, values)
        return values, np.flatnonzero(unreadable | np.isinf(values))

    @property
    def percent(self) -> bool:
        return not self.typed and bool(pc.all(pc.ends_with(self.sample, "%"), min_count=1).as_py())

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.column.cast(pa.string()).dictionary_encode().combine_chunks()

    def distinct(self, kept: Collection[str] = ()) -> tuple[np.ndarray, pa.Array]:
        """Each row's index into the distinct texts, or -1; and those texts."""
        raw = self._encoded
        clean = self.text(raw.dictionary, kept).dictionary_encode()  # far fewer cells to trim
        return to_numpy(clean.indices.take(raw.indices).fill_null(-1)), clean.dictionary

    def counts(self) -> dict[str, int]:
        """How many cells have each text, the usual codes for a gap among them."""
        codes, texts = self.distinct(kept=GAP_SPELLINGS[1:])
        return dict(zip(texts.to_pylist(), np.bincount(codes + 1, minlength=len(texts) + 1)[1:].tolist()))
