"""A workbook's sheet as CSV, so that titles, gaps and totals are judged just as in a text file."""

import csv
import datetime
import functools
import io
import posixpath
import re
import zipfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from trainkit.data.tables.sheet import Reading
from trainkit.errors import Mistake, suggest

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_BYTES = 1 << 30
MAX_CELLS = 100_000_000
Grid = list[list[Any]]


def as_csv(path: Path, reading: Reading) -> bytes:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        if _too_large(path):
            raise Mistake(f"{path.name} is larger than a workbook may be. Save the sheet as CSV.")
        book = CalamineWorkbook.from_path(path)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        name = reading.sheet or next(iter(names), "")
        if name not in names:
            raise Mistake(f"{path.name} has no sheet of cells named '{name}'. {suggest(name, names)}")
        knows_merges = path.suffix.lower() != ".ods"
        sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
        rows: Grid = sheet.to_python(skip_empty_area=False)
        _show_errors(rows, _xml(path, name))
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise Mistake(f"cannot read {path.name} as a workbook: {error}.") from None
    if knows_merges:
        _unmerge(rows, sheet.merged_cell_ranges)

    def plain(value: Any) -> Any:
        if isinstance(value, datetime.timedelta) and reading.durations_in_seconds:
            value = value.total_seconds()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    text = io.StringIO()
    csv.writer(text).writerows([*map(plain, row)] for row in rows)
    return text.getvalue().encode()


def _unmerge(rows: Grid, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A merged cell gives its value to all that it covers. One alone in its row is a title, and stays one cell."""
    is_title = functools.cache(lambda row: sum(cell != "" for cell in rows[row]) <= 1)
    for (top, left), (bottom, right) in sorted(ranges):
        if top < len(rows) and left < len(rows[top]):
            value, end = rows[top][left], left + 1 if is_title(top) else min(right + 1, len(rows[top]))
            for row in rows[top : bottom + 1]:
                row[left:end] = [value] * (end - left)


def _show_errors(rows: Grid, xml: bytes) -> None:
    """calamine reads #DIV/0! and its kin as empty, which would hide them among the missing cells."""
    for letters, digits, error in re.findall(rb'<c r="([A-Z]+)(\d+)"[^>]*t="e"[^>/]*>.*?<v>(.*?)<', xml):
        row = rows[int(digits) - 1] if int(digits) <= len(rows) else []
        if _number(letters) <= len(row):
            row[_number(letters) - 1] = error.decode()


def _number(letters: bytes) -> int:
    return functools.reduce(lambda total, letter: total * 26 + letter - ord("A") + 1, letters, 0)


def _xml(path: Path, name: str) -> bytes:
    """An .xlsx file's part for one sheet. The numbers in the parts' names say nothing of the sheets' order."""
    if not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        try:
            book, links = (archive.read(f"xl/{part}") for part in ("workbook.xml", "_rels/workbook.xml.rels"))
            sheet = {each.get("name"): each for each in ElementTree.fromstring(book).iterfind(".//{*}sheet")}[name]
            link = {key.rpartition("}")[2]: value for key, value in sheet.items()}["id"]
            target = {each.get("Id"): each.get("Target", "") for each in ElementTree.fromstring(links)}[link]
            return archive.read(posixpath.join("xl", target).lstrip("/"))
        except KeyError:  # another kind of workbook
            return b""


def _too_large(path: Path) -> bool:
    """Judged before unpacking. One stray cell far from the rest makes a sheet huge, because it is read as a grid."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            return True
        starts = [
            archive.open(name).read(4096) for name in archive.namelist() if name.startswith("xl/worksheets/sheet")
        ]
    corners = re.findall(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', b"".join(starts))
    return any(_number(letters) * int(digits) > MAX_CELLS for letters, digits in corners)
