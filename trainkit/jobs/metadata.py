"""All that it takes to make an exported model's input from a table or an image. docs/export.md shows how."""

from typing import Any

from trainkit.data import decode, depth
from trainkit.data.description import Description


def metadata(description: Description) -> dict[str, Any]:
    found: dict[str, Any] = {"task": description.task, "input_shape": description.raw_shape}
    found |= {"classes": description.classes} if description.classes else {"targets": description.targets}
    if description.kind == "table":
        return found | _of_table(description)
    return found | ({"image": _of_image(description)} if description.takes_image_files else {})


def _of_image(description: Description) -> dict[str, Any]:
    return {
        "mode": "L" if description.raw_shape[0] == 1 else "RGB",
        "draft": decode.draft_side(description.raw_shape),
        "upright": True,
        "ranges": {"uint16": depth.FULL_RANGE} | description.ranges,
        "background": "white",
        "resample": decode.FILTER.name,
    }


def _of_table(description: Description) -> dict[str, Any]:
    from trainkit.data.tables import dates, labels
    from trainkit.data.tables.cells import gap_numbers, gap_texts
    from trainkit.data.tables.columns import LABELS, Column

    columns, reading = [Column(**column) for column in description.columns], description.reading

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

    return {
        "inputs": [name for column in columns for name in column.inputs],
        "vocabularies": {column.name: column.levels for column in columns if column.levels},
        "columns": list(map(about, columns)),
        "decimal": "," if (reading["decimal"] or reading["habit"][1]) == "comma" else ".",
        "date_parts": dates.PARTS,
    }
