"""All that it takes to make an exported model's input from a table. docs/export.md shows how."""

from typing import Any

from trainkit.data.description import Description
from trainkit.data.tables import dates, labels
from trainkit.data.tables.cells import gap_numbers, gap_texts
from trainkit.data.tables.columns import LABELS, Column
from trainkit.data.tables.encode import columns_of


def metadata(description: Description, media: list[dict[str, Any]]) -> dict[str, Any]:
    columns, reading = [Column(**column) for column in columns_of(description).columns], description.reading

    def about(column: Column) -> dict[str, Any]:
        found: dict[str, Any] = {"name": column.name, "type": column.type}
        found["missing"] = gap_texts(reading["missing"], column.kept)
        if column.type in LABELS:
            names = [*column.levels, *column.aliases, *(labels.BOOLEANS if column.type == "boolean" else ())]
            keys = [labels.label_key(name, column.type, column.exact) for name in names]
            codes = dict(zip(names, labels.find_levels(keys, column.levels, column.aliases)))
            numbers = [[float(number), code] for number, code in labels.numbered_levels(column.levels).items()]
            return found | {"case_matters": column.exact, "codes": codes, "numbers": numbers}
        if column.type == "number":
            return found | {"missing_numbers": gap_numbers(reading["missing"])}
        date = {"parts": column.parts, "dayfirst": bool(column.dayfirst), "last_year": column.last_year}
        date["yearfirst"] = bool(column.yearfirst)
        return found | {"zone": column.zone} | (date if column.type == "date" else {})

    of_media = {"media": [each | {"missing": gap_texts(reading["missing"])} for each in media]} if media else {}
    return of_media | {
        "inputs": [name for column in columns for name in column.inputs],
        "vocabularies": {column.name: column.levels for column in columns if column.levels},
        "columns": list(map(about, columns)),
        "decimal": "," if (reading["decimal"] or reading["notation"][1]) == "comma" else ".",
        "date_parts": dates.PARTS,
    }
