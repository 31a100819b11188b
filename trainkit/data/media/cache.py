"""A frozen backbone's features on disk, by content, so that none is computed twice."""

import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

import filelock
import numpy as np
from tqdm import tqdm

from trainkit.data.media.items import Items
from trainkit.files import cache_folder

VERSION = 1  # part of the file's name
ASKED_AT_ONCE = 500
Compute = Callable[[list[int]], Iterator[tuple[Sequence[int], np.ndarray]]]  # gives some of the rows, with theirs


def features(items: Items, slot: str, compute: Compute, label: str | None) -> np.ndarray:
    """(items, values). Each block is kept as it is done, so a pass that was stopped goes on. `label` shows a bar."""
    places: dict[bytes, list[int]] = {}
    for row, key in enumerate(items.keys):
        places.setdefault(key, []).append(row)
    found = np.empty((0, 0), np.float32)

    def put(key: bytes, values: np.ndarray) -> None:
        nonlocal found
        found = found if len(found) else np.empty((len(items), len(values)), np.float32)
        found[places.pop(key)] = values

    with ExitStack() as stack:
        store, keys = _opened(slot, stack), list(places)
        for start in range(0, len(keys), ASKED_AT_ONCE):
            some = keys[start : start + ASKED_AT_ONCE]
            with suppress(sqlite3.Error):
                asked = f"SELECT key, content FROM features WHERE key IN ({','.join('?' * len(some))})"
                for key, content in store.execute(asked, some):
                    put(key, np.frombuffer(content, np.float32))
        if not places:
            return found
        pace = {"mininterval": 0.2 if sys.stderr.isatty() else 20, "maxinterval": 60}
        with tqdm(None, label, len(keys), initial=len(keys) - len(places), disable=not label, **pace) as bar:
            for rows, block in compute([rows[0] for rows in places.values()]):
                done = [(items.keys[row], values.tobytes()) for row, values in zip(rows, block)]
                with suppress(sqlite3.Error), store:  # a full disk costs only the next run's time
                    store.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", done)
                for row, values in zip(rows, block):
                    put(items.keys[row], values)
                bar.update(len(rows))
    return found


def _opened(slot: str, stack: ExitStack) -> sqlite3.Connection:
    """Locked, since a sweep's workers all arrive at once. One that is damaged starts again."""
    file = cache_folder() / "features" / f"{slot}-{VERSION}.sqlite"
    with suppress(OSError, sqlite3.Error):
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(filelock.FileLock(file.with_suffix(".lock")))
        with suppress(sqlite3.DatabaseError):
            return _connected(str(file), stack)
        file.unlink()
        return _connected(str(file), stack)
    return _connected(":memory:", stack)


def _connected(file: str, stack: ExitStack) -> sqlite3.Connection:
    store = stack.enter_context(closing(sqlite3.connect(file)))
    store.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, content BLOB)")
    return store
