"""From a file of any supported format, or a DataFrame, to a Sheet."""

import csv
import functools
import re
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.idx import MAX_UNPACKED_BYTES
from trainkit.data.tables import workbook
from trainkit.data.tables.sheet import Expected, Reading, Sheet, column_names
from trainkit.data.tables.text import MAX_ROW_BYTES, Opener, read_text
from trainkit.errors import Mistake, suggest

PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
# Unrestricted detection takes Western files for Central European or Chinese ones.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]
MAX_CELLS = 1_000_000_000
TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second


def read_file(path: Path, reading: Reading, expected: Expected) -> Sheet:
    sheet = _read_file(path, reading, expected)
    sheet.folder = path.absolute().parent
    return sheet


def _read_file(path: Path, reading: Reading, expected: Expected) -> Sheet:
    if not path.is_file():
        siblings = [other.name for other in path.parent.glob("*.*")]
        advice = suggest(path.name, siblings) if siblings and not path.exists() else ""
        raise Mistake(f"{path} {'is a folder, not a table' if path.exists() else 'does not exist'}. {advice}".strip())
    _refuse_large(path, path.stat().st_size)
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _parquet(path, reading)
        if path.suffix.lower() in workbook.SUFFIXES:
            opener = functools.partial(pa.BufferReader, workbook.as_csv(path, reading))
            return read_text(path.name, opener, "utf_8", reading, expected, grid=True)
        return _text(path, reading, expected)
    except (UnicodeError, LookupError) as error:
        raise Mistake(f"cannot decode {path.name}: {error}. Set data.encoding to the one it was saved in.") from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise Mistake(f"cannot read {path.name}: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _refuse_large(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise Mistake(f"{path.name} is larger than a table may be, {MAX_UNPACKED_BYTES >> 30} GiB.")


def _text(path: Path, reading: Reading, expected: Expected) -> Sheet:
    packing = PACKINGS.get(path.suffix.lower())

    def opener() -> pa.NativeFile:
        return pa.input_stream(str(path), packing)

    if packing:  # measured first, so that nothing too large is ever held
        with opener() as stream:
            size = 0
            while block := stream.read_buffer(1 << 24):
                _refuse_large(path, size := size + block.size)
    encoding = reading.encoding or _encoding(path, opener)
    if Path(path.stem if packing else path.name).suffix.lower() in JSON_LINES:
        sheet = _json_lines(path, lambda: pa.transcoding_input_stream(opener(), encoding, "utf_8"), reading)
    else:
        sheet = read_text(path.name, opener, encoding, reading, expected)
    if not reading.encoding and not encoding.startswith("utf") and (word := _telling_word(sheet)):
        sheet.notes.append(f"note: read as {encoding}, which gives '{word}'. If that is misspelt, set data.encoding")
    return sheet


def _encoding(path: Path, opener: Opener) -> str:
    with opener() as stream:
        # Long stretches of ASCII tell nothing, and would take a third of the time that reading a table does.
        # The first block is kept, and so is each after one that is not ASCII, which may end inside a character.
        pairs = pairwise(chain([b"\x80"], iter(lambda: stream.read(1 << 20), b"")))
        telling = b"".join(block for before, block in pairs if not (before.isascii() and block.isascii()))
    match = charset_normalizer.from_bytes(telling, cp_isolation=ENCODINGS).best()
    if match is None:
        raise Mistake(
            f"{path.name} is not text in UTF-8, UTF-16, cp1252 or GB18030. If it is text, name its encoding, "
            "as in data.encoding=cp1251. If it is packed as .zip or .xz, unpack it."
        )
    return match.encoding


def _telling_word(sheet: Sheet) -> str | None:
    """A word that another encoding would read differently."""
    for column in [*sheet.columns.values(), pa.chunked_array([list(sheet.columns)], pa.string())]:
        if pa.types.is_string(column.type) and (row := pc.index(pc.string_is_ascii(column), False).as_py()) >= 0:
            return re.findall(r"[!-~]{0,15}[^\0-~][^\0- ]{0,15}", column[row].as_py())[0]
    return None


def _json_lines(path: Path, opener: Opener, reading: Reading) -> Sheet:
    from pyarrow import json

    def read(schema: pa.Schema | None = None) -> pa.Table:
        return json.read_json(opener(), json.ReadOptions(block_size=MAX_ROW_BYTES), json.ParseOptions(schema))

    try:
        table = read()
        if dates := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
            # As they are written: Arrow's own reading forgets their zones.
            table = read(pa.schema(dict.fromkeys(dates, pa.string()))).select(table.column_names)
    except pa.ArrowInvalid as error:
        raise Mistake(
            f"cannot read {path.name}: {str(error).rstrip('.')}. JSON is read as one object on each line, "
            "in which each key keeps one type, or is null."
        ) from None
    return _typed(path.name, table.column_names, table.columns, reading)


def _parquet(path: Path, reading: Reading) -> Sheet:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    if file.metadata.num_rows * len(column_names(file.schema_arrow.names, path.name)) > MAX_CELLS:
        raise Mistake(f"{path.name} has more cells than a table may have, {MAX_CELLS:,}.")
    table = file.read()
    return _typed(path.name, table.column_names, table.columns, reading)


def from_memory(frame: Any, reading: Reading) -> Sheet:
    """A DataFrame, an Arrow table, a mapping of columns, or a list of rows that are mappings."""
    if isinstance(frame, list):
        frame = {name: [row.get(name) for row in frame] for name in dict.fromkeys(key for row in frame for key in row)}
    if not hasattr(frame, "items"):
        table = pa.table(frame)
        return _typed("the input", table.column_names, table.columns, reading)
    if hasattr(frame, "columns") and (levels := [n for n in frame.index.names if n is not None and n not in frame]):
        frame = frame.reset_index(levels)  # a named index is a column in any file that the frame is saved to
    names, columns = [], []
    for name, values in frame.items():
        values = [values] if np.ndim(values) == 0 else values
        try:
            column = pa.array(values, from_pandas=True)
        except pa.ArrowException:  # numbers and text in one column
            column = pa.array([None if value is None else str(value) for value in values])
        names.append(str(name))
        columns.append(column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column]))
    if len({len(column) for column in columns}) != 1:
        raise Mistake("the input needs at least one column, and all of the same length.")
    return _typed("the input", names, columns, reading)


def _typed(source: str, header: Sequence[str], columns: Sequence[pa.ChunkedArray], reading: Reading) -> Sheet:
    sheet = Sheet(source, {}, np.arange(1, len(columns[0]) + 1 if columns else 0), unit="row")
    for name, column in zip(column_names(header, source), columns):
        if pa.types.is_duration(column.type) and reading.durations_in_seconds:
            ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
            sheet.columns[name] = pc.divide(ticks, TICKS[column.type.unit])
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            sheet.columns[name] = column
        elif (text := _as_text(column)) is not None:
            sheet.columns[name] = text
        else:
            sheet.notes.append(f"left out: {name} (lists or bytes)")
            if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
                sheet.lists[name] = column
    return sheet


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        return None if pa.types.is_nested(column.type) or pa.types.is_binary(column.type) else column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Arrow has many more kinds of bytes
        return None
