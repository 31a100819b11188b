"""Made-up data of any size."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv


def write_table(path: str, rows: int, numbers: int = 24, categories: int = 5) -> str:
    """`numbers + categories + 1` columns, the last of them `label`. One cell in fifty of the first is empty."""
    random = np.random.default_rng(0)
    columns = {f"n{index}": random.normal(index, 1 + index, rows).round(4) for index in range(numbers)}
    codes = [random.integers(0, 4 + 3 * index, rows) for index in range(categories)]
    signal = np.sin(2 * columns["n0"]) + (columns["n1"] > 1) * (codes[0] - 1.5) + random.normal(0, 0.3, rows)
    columns["n0"] = pa.array(columns["n0"], mask=random.random(rows) < 0.02)
    names = pa.array([f"kind {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"])
    columns |= {f"c{index}": names.take(code) for index, code in enumerate(codes)}
    columns["label"] = pa.array(["no", "yes"]).take((signal > 0).astype(int))
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))
    return path


def write_photos(folder: str, count: int, side: int = 160) -> str:
    """JPEGs of three classes, told apart by their tint."""
    random = np.random.default_rng(0)
    for index in range(count):
        place = Path(folder, "rgb"[index % 3])
        place.mkdir(parents=True, exist_ok=True)
        small = random.integers(0, 200, (8, 8, 3)) + 40 * np.eye(3)[index % 3]
        Image.fromarray(small.astype(np.uint8)).resize((side, side * 3 // 4)).save(place / f"{index}.jpg")
    return folder
