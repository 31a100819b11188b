"""Where a backbone's files are, and which ones they are. This imports no transformers, which takes seconds."""

import hashlib
import importlib.util
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkit.errors import Mistake, import_extra
from trainkit.files import read_json

EXTRA = "pretrained"
WEIGHTS = "model*.safetensors"
FILES = [WEIGHTS, "*.json", "*.txt", "*.model"]  # neither code nor pickles
POOLING = "1_Pooling/config.json"
USUAL_LENGTH = 512


@dataclass
class Files:
    folder: Path
    revision: str | None  # the hub's commit; None for a folder of the user's

    @cached_property
    def digest(self) -> str:
        """Of all that decides its features, wherever it lies."""
        found = hashlib.sha256()
        for file in sorted({file for pattern in (*FILES, POOLING) for file in self.folder.glob(pattern)}):
            with file.open("rb") as content:
                found.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
        return found.hexdigest()

    def settings(self, name: str) -> Any:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    @property
    def longest(self) -> int:
        """The tokens that it takes of a text."""
        config = self.settings("config.json")
        after_padding = any(kind in config.get("model_type", "") for kind in ("roberta", "mpnet", "camembert"))
        limits = [
            self.settings("sentence_bert_config.json").get("max_seq_length"),
            self.settings("tokenizer_config.json").get("model_max_length"),
            (config.get("max_position_embeddings") or config.get("n_positions") or 0) - 2 * after_padding,
        ]
        return int(min((limit for limit in limits if limit and 0 < limit < 1e6), default=USUAL_LENGTH))


def locate(source: str, key: str, revision: str | None = None) -> Files:
    """`source` is a folder or a name on the hub, and `key` the setting that gave it."""
    if not importlib.util.find_spec("transformers"):
        import_extra("transformers", EXTRA)
    if Path(source).is_absolute() and not Path(source).is_dir():
        raise Mistake(f"{key}={source} is not a folder.")
    folder = Path(source) if Path(source).is_absolute() else _downloaded(source, key, revision)
    if not _is_whole(folder):
        raise Mistake(
            f"{key}={source} needs a config.json, and its weights as safetensors: other formats can run code. "
            "Save it again with save_pretrained(FOLDER), and name that folder."
        )
    return Files(folder, None if Path(source).is_absolute() else folder.name)


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob(WEIGHTS))


def _downloaded(name: str, key: str, revision: str | None) -> Path:
    """A copy that is already here is used as it is, with no call to the hub."""
    hub = import_extra("huggingface_hub", EXTRA)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # One at a time: all but one of the files are tiny.
    options = {"revision": revision, "allow_patterns": FILES, "ignore_patterns": ["onnx/*", "openvino/*"]}
    found: Path | None = None
    for here in (True, False):
        try:
            found = Path(hub.snapshot_download(name, local_files_only=here, max_workers=1, **options))
            if _is_whole(found) and any(found.glob("*[rn]_config.json")):  # a tokenizer's or a processor's
                break
        except Exception as error:  # the hub's and the network's errors share no class
            if not here and not found:
                reason = str(error).strip().partition("\n")[0].partition(". ")[0]
                raise Mistake(
                    f"{key}={name} is no folder, has no copy here, and cannot be downloaded: {reason}. "
                    f"On a machine with a network, run `hf download {name} --local-dir FOLDER`; "
                    f"then bring that folder, and set {key}=FOLDER."
                ) from None
    assert found
    return found
