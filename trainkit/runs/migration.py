"""Folders of format 1, brought to today's form in memory. `old_splits.py` finds their rows."""

import re
from typing import Any

from trainkit.runs.folder import FORMAT, Folder

Values = dict[str, Any]
# For each kind of data, the keys that format 1 did not have, with the values that give its behaviour.
NEW_READING: Values = {"header": "auto", "not_missing": [], "image_root": None}
NEW_DATA_KEYS: dict[str, Values] = {
    "trainkit.data.tables.table": NEW_READING | {"scale_target": True, "label_separator": None},
    "trainkit.data.arrays.arrays": {"scale_target": True},
}
# Each deep image was scaled by itself, to the first of these whites that held it.
RANGES = {"uint16": [0, 65535], "int32": [0, 255, 65535], "float32": [0, 1, 255, 65535]}
LAST_YEAR = 2069
MISREAD = (
    ", or trainkit 0.1 misread it, as it did stray quotes, merged cells, totals, "
    "a first row with gaps and folders named like splits"
)


def is_old(folder: Folder) -> bool:
    return folder.record.get("format", FORMAT) < FORMAT


def config(values: Values, folder: Folder) -> Values:
    """A config from `folder`, whole or in part, with nothing left to a default that has changed."""
    if not is_old(folder):
        return values
    if isinstance(data := values.get("data"), dict):
        target = str(data.get("_target_", "trainkit."))
        new = NEW_DATA_KEYS.get(target, {} if target.startswith("trainkit.") else {"scale_target": True})
        values = values | {"data": data | {key: value for key, value in new.items() if key not in data}}
    if isinstance(model := values.get("model"), dict) and model.get("_target_") == "trainkit.models.MLP":
        values = values | {"model": model | {"features": None}}
    if values.get("folds", "auto") == "auto" and "epochs" in values:
        values = values | {"folds": 1}
    if "monitor" in values and values["monitor"] is None:
        values = values | {"monitor": folder.record.get("monitor")}
    return values


def plan(values: Values) -> Values:
    higher = str(values["monitor"]).partition("/")[2] in ("accuracy", "top5", "f1", "auroc", "r2")
    return {"mode": "max" if higher else "min"} | {
        key: value for key, value in values.items() if key != "data_fingerprint"
    }


def description(values: Values, folder: Folder) -> Values:
    """From data.json. A kill while a resume was upgrading the folder may have left that in today's form already."""
    if not is_old(folder) or "inputs" in values:
        return values
    kind, classes, reading = values["kind"], values["classes"], dict(values["reading"])
    inputs = {key: values[key] for key in ("raw_shape", "raw_dtype", "center", "scale")}
    if kind == "table":
        inputs |= {key: values[key] for key in ("gaps", "quantiles", "levels")}
        inputs |= {
            "field": "columns",
            "media": [],
            "blocks": {},
            "edges": [],
            "lines": [],
            "seen": None,
            "columns": list(map(_column, values["columns"])),
        }
        headless = reading.pop("headless")
        reading |= NEW_READING | {
            "notation": reading.pop("habit"),
            "durations_in_seconds": False,
            "header_rows": int(not headless),
            "names": headless or [*reading["order"], *values["targets"], *filter(None, [reading["id"]])],
            "target": reading["target"] and _column(reading["target"]),
        }
    elif len(values["raw_shape"]) == 3:
        last = reading.pop("channels_last", False)
        inputs |= {"field": "image", "whole": False, "pad": values["pad"], "ranges": RANGES, "channels_last": last}
    else:
        inputs |= {"field": "array", "whole": False}
    target = {"names": values["targets"], "classes": classes, "shape": values["target_shape"]}
    if classes:
        target |= {"field": "classes", "ignored": None, "by_number": kind == "images", "dtype": None}
        target |= {"shares": []}
    else:
        target |= {"field": "quantity", "center": values["target_center"], "scale": values["target_scale"], "span": []}
        target |= {"offset": [], "floor": []}
    found = {"source": kind, "inputs": inputs, "target": target, "reading": reading}
    return found | {"output": "scores", "class_axis": None, "members": [], "media": []}


def _column(column: Values) -> Values:
    short_numbers = (level for level in column["levels"] if re.fullmatch(r"-?[1-9]\d{0,2}", level))
    return {key: value for key, value in column.items() if key != "keep_na"} | {
        "last_year": LAST_YEAR,
        "yearfirst": False,
        "zone": None,  # zones were dropped
        "kept": ["NA"] * column["keep_na"],
        "aliases": {f"{level}{mark}000": level for level in short_numbers for mark in ".,"},  # 10,000 was read as 10
    }


def old_column(column: Values) -> Values:
    """As format 1 stored it, and so as it went into the data's fingerprint."""
    start = {key: column[key] for key in ("name", "type", "parts", "dayfirst", "exact")}
    return start | {"keep_na": bool(column["kept"]), "levels": column["levels"]}
