"""From a file of any supported format, or a DataFrame, to a Sheet."""

import csv
import functools
import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa

from trainkit.data.idx import MAX_UNPACKED_BYTES
from trainkit.data.tables.layout import read_text
from trainkit.data.tables.sheet import Reading, Sheet, column_names
from trainkit.errors import Mistake, suggest

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Unrestricted detection takes Western files for Central European or Chinese ones.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]
MAX_WORKBOOK_BYTES = 1 << 30
MAX_CELLS = 1_000_000_000
MAX_WORKBOOK_CELLS = 100_000_000


def read_file(path: Path, reading: Reading, expected: Sequence[str]) -> Sheet:
    """`expected` are names that should be in the header, and so help to find it."""
    if not path.is_file():
        siblings = [other.name for other in path.parent.glob("*.*")]
        advice = suggest(path.name, siblings) if siblings and not path.exists() else ""
        raise Mistake(f"{path} {'is a folder, not a table' if path.exists() else 'does not exist'}. {advice}".strip())
    if path.stat().st_size > MAX_UNPACKED_BYTES:
        raise Mistake(f"{path.name} is larger than a table may be, {MAX_UNPACKED_BYTES >> 30} GiB.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _parquet(path)
        if path.suffix.lower() in WORKBOOKS:
            content = _workbook(path, reading.sheet)
            sheet = read_text(path.name, lambda: pa.BufferReader(content), "utf_8", expected, separators=",")
            sheet.unit = "row"
            return sheet
        return read_text(path.name, lambda: pa.OSFile(str(path)), reading.encoding or _encoding(path), expected)
    except (UnicodeError, LookupError) as error:
        raise Mistake(f"cannot decode {path.name}: {error}. Set data.encoding to the one it was saved in.") from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise Mistake(f"cannot read {path.name}: {str(error).rstrip('.')}.") from None


def _encoding(path: Path) -> str:
    match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS).best()
    if match is None:
        raise Mistake(
            f"{path.name} is not text in UTF-8, UTF-16, cp1252 or GB18030. If it is text, name its encoding, "
            "as in data.encoding=cp1251. If it is packed, unpack it."
        )
    return match.encoding


def _parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    if file.metadata.num_rows * len(column_names(file.schema_arrow.names, path.name)) > MAX_CELLS:
        raise Mistake(f"{path.name} has more cells than a table may have, {MAX_CELLS:,}.")
    table = file.read()
    return _typed(path.name, table.column_names, table.columns)


def from_memory(frame: Any) -> Sheet:
    """A DataFrame, an Arrow table, a mapping of columns, or a list of rows that are mappings."""
    if isinstance(frame, list):
        frame = {name: [row.get(name) for row in frame] for name in dict.fromkeys(key for row in frame for key in row)}
    if not hasattr(frame, "items"):
        table = pa.table(frame)
        return _typed("the input", table.column_names, table.columns)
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
    return _typed("the input", names, columns)


def _typed(source: str, header: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> Sheet:
    sheet = Sheet(source, {}, np.arange(1, len(columns[0]) + 1 if columns else 0), unit="row")
    for name, column in zip(column_names(header, source), columns):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            sheet.columns[name] = column
        elif pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            sheet.notes.append(f"left out: {name} (lists or bytes)")
        else:
            sheet.columns[name] = column.cast(pa.string())
    return sheet


def _workbook(path: Path, name: str | None) -> bytes:
    """A sheet as CSV, so that titles, gaps and totals are judged just as in a text file."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path) if not _too_large(path) else None
        if book is None:
            raise Mistake(f"{path.name} is larger than a workbook may be. Save the sheet as CSV.")
        if name is not None and name not in book.sheet_names:
            raise Mistake(f"{path.name} has no sheet '{name}'. {suggest(name, book.sheet_names)}")
        index = book.sheet_names.index(name) if name else 0
        rows: list[list[Any]] = book.get_sheet_by_index(index).to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise Mistake(f"cannot read {path.name} as a workbook: {error}.") from None
    # calamine reads #DIV/0! and its kin as empty, which would hide them among the missing cells.
    for letters, digits, error_text in re.findall(rb'<c r="([A-Z]+)(\d+)"[^>]*t="e".*?<v>(.*?)<', _xml(path, index)):
        row = rows[int(digits) - 1] if int(digits) <= len(rows) else []
        if _number(letters) <= len(row):
            row[_number(letters) - 1] = error_text.decode()
    text = io.StringIO()
    csv.writer(text).writerows([int(v) if isinstance(v, float) and v.is_integer() else v for v in row] for row in rows)
    return text.getvalue().encode()


def _number(letters: bytes) -> int:
    return functools.reduce(lambda total, letter: total * 26 + letter - ord("A") + 1, letters, 0)


def _xml(path: Path, index: int) -> bytes:
    member = zipfile.Path(path, f"xl/worksheets/sheet{index + 1}.xml") if zipfile.is_zipfile(path) else None
    return member.read_bytes() if member and member.exists() else b""


def _too_large(path: Path) -> bool:
    """Judged before unpacking. One stray cell far from the rest makes a sheet huge, because it is read as a grid."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            return True
        starts = [
            archive.open(name).read(4096) for name in archive.namelist() if name.startswith("xl/worksheets/sheet")
        ]
    corners = re.findall(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', b"".join(starts))
    return any(_number(letters) * int(digits) > MAX_WORKBOOK_CELLS for letters, digits in corners)
