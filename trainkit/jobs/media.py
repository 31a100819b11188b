"""How a run takes its texts and images, and what follows from that for its other settings."""

from dataclasses import replace

import torch

from trainkit.config.sources import shipped
from trainkit.config.tree import Config
from trainkit.config.validate import AUTO
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.fields import Columns, Frozen, Image, Medium, Ngrams, Pixels, Tuned
from trainkit.data.fields.media import Place
from trainkit.data.media import encoding
from trainkit.data.media.items import ALONE, IMAGE, TEXT
from trainkit.errors import Mistake
from trainkit.jobs.parts import is_pretrained, is_tuned, label

NGRAMS, FEWEST_NGRAMS = 4096, 512  # features for all columns of text together, and for each
BESIDE_OTHERS = 4.0  # n-grams are so much smaller there, or the rows would be learned by heart before the numbers are


def is_one_image(config: Config, data: Data) -> bool:
    """Whether a table is a column of images and nothing else, which any model for images can take."""
    inputs = data.description.inputs
    alone = isinstance(inputs, Columns) and not inputs.columns and [each["type"] for each in inputs.media] == [IMAGE]
    return alone and not is_pretrained(config)


def attach(config: Config, data: Data, device: torch.device, quiet: bool) -> Data:
    """`data` with its media as part of its inputs."""
    description, train = data.description, data.splits.get("train")
    if not (is_pretrained(config) or (train and train.media and description.source == "table")):
        return replace(data, description=replace(description, media=[]))
    takes_files = isinstance(description.inputs, Image) and description.inputs.takes_files
    if not train or not (train.media or (takes_files and description.source != "custom")):
        raise Mistake(
            "model=pretrained needs photos, or a table with a column of text or of images, and none is used here. "
            + "".join(f"It has {line}. " for line in data.report if line.startswith("left out: "))
            + "To name such a column, set data.types.COLUMN=text or image."
        )
    place = Place(device, str(config["precision"]), quiet)
    media, parts = encoding.media_of(description, train.x, train.media), []
    kinds = [items.kind for items in media.values()]
    _refuse_what_cannot_apply(config, data, kinds)
    for name, items in media.items():
        part = _wanted(config, name, items.kind, kinds.count(TEXT), bool(description.inputs.identity))
        if not (kept := _as_stored(config, part, description)):
            part.learn(items, train.rows.numpy(), place)
        parts.append(kept or part)
    if is_one_image(config, data) and "model" not in config.chosen():
        config.values["model"] = {"_target_": AUTO}
    data = encoding.encode(data, description.with_media(parts), place)
    lines = (line for part in parts for line in (f"{_called(part)}: {part.report()}", *part.notes()))
    return replace(data, report=[*data.report, *lines])


def _called(part: Medium) -> str:
    return "images" if part.name == ALONE else part.name


def _wanted(config: Config, name: str, kind: str, texts: int, has_others: bool) -> Medium:
    if is_pretrained(config):
        return (Tuned if is_tuned(config) else Frozen)(name, kind, source=config["model"][kind])
    if kind == TEXT:
        return Ngrams(name, kind, max(NGRAMS // texts, FEWEST_NGRAMS), scale=BESIDE_OTHERS if has_others else 1.0)
    return Pixels(name, kind)


def _as_stored(config: Config, wanted: Medium, description: Description) -> Medium | None:
    """What a stored run has fitted. Its own backbone may have moved, but another trial of a sweep may have another."""
    for part in (part for part in description.media if (type(part), part.name) == (type(wanted), wanted.name)):
        if isinstance(part, Frozen) and isinstance(wanted, Frozen):
            return replace(part, source=wanted.source) if config.settled or part.source == wanted.source else None
        return part
    return None


def with_backbones_of(config: Config, description: Description) -> Description:
    """A stored run's, with its backbones where `config` says that they are."""
    if not is_pretrained(config):
        return description
    parts = (part for part in description.media if isinstance(part, Frozen))
    return description.with_media([replace(part, source=config["model"][part.kind]) for part in parts])


def _refuse_what_cannot_apply(config: Config, data: Data, kinds: list[str]) -> None:
    if is_pretrained(config) and any(config["data"]["augment"].values()):
        why = "fine-tuning gives photos random crops and flips by itself"
        if not config["model"]["finetune"]:
            why = "a frozen backbone sees each photo once. With model.finetune=true, photos get random crops and flips"
        raise Mistake(f"data.augment would have no effect: {why}. Remove it.")
    if is_pretrained(config) and config["data"].get("size") and label(config, "data") != "digits":
        raise Mistake("data.size would have no effect: a backbone has a size of its own. Remove it.")
    images = [name for name, items in data.splits["train"].media.items() if items.kind == IMAGE]
    takes_both = is_pretrained(config) or config.has_own("model") or label(config, "model") in ("mlp", AUTO)
    if images and not (takes_both or is_one_image(config, data)):
        raise Mistake(
            f"model '{label(config, 'model')}' cannot take the images in '{images[0]}' beside other columns. "
            "Use model=mlp or model=pretrained, or leave some out with data.ignore."
        )
    for kind in {TEXT, IMAGE} - set(kinds) if is_pretrained(config) else ():
        if config["model"][kind] != shipped("model")["pretrained"][kind]:
            raise Mistake(f"model.{kind} would have no effect: this run has no {kind}s. Remove it.")
