"""The settings that follow from the data's size and kind, where the user has left them alone."""

import math

from trainkit.config.tree import Config
from trainkit.config.validate import AUTO
from trainkit.data.description import Description
from trainkit.data.fields import Classes, Columns, Frozen, Input, Labels, Mixed, Ngrams, Pixels, Quantity
from trainkit.data.media.items import IMAGE, TEXT
from trainkit.jobs.parts import is_pretrained, is_tuned, label

ROWS_FOR_ALL_EPOCHS, STEPS_FOR_NGRAMS = 4000, 1400
AVERAGED = 0.1  # about this share of a run's steps count in the table model's weights
DROPOUT_ALONE: dict[type, float] = {Classes: 0.3, Labels: 0.5, Quantity: 0.1}
# For fine-tuning, by the backbone's kind: its rate, as a share of the head's; and the rows in a batch.
TUNING, TUNING_EPOCHS = {TEXT: (0.15, 32), IMAGE: (0.025, 16)}, 4


def is_embedded(config: Config, inputs: Input) -> bool:
    """Whether it is the table model, or the head on a backbone, which is the same."""
    built_in = label(config, "model") in ("mlp", "pretrained") and config["model"].get("features")
    return bool(built_in) and isinstance(inputs, Columns | Mixed)


def batch_size(config: Config, description: Description, given: int | str | None, rows: int) -> int:
    """`auto` is a power of two from 32 to 1,024 that gives an epoch about a hundred steps.

    The table model gains from more steps, and the compiled engine makes them cheap.
    """
    if is_tuned(config) and "batch_size" not in config.chosen():
        given = config.values["batch_size"] = min(TUNING[part.kind][1] for part in description.media)
    wanted = math.isqrt(rows // 2) if is_embedded(config, description.inputs) else rows // 64
    sizes = {"full": rows, AUTO: min(max(1 << wanted.bit_length() >> 1, 32), 1024)}
    return min(sizes[given] if isinstance(given, str) else given or 1, rows)


def suit(config: Config, description: Description, rows: int, batch_size: int) -> None:
    if any(isinstance(part, Pixels) for part in description.media) and "epochs" not in config.chosen():
        config.values["epochs"] //= 2  # as many as a folder of images gets
    if is_pretrained(config) and config["model"].get("hidden") is None:
        config.values["model"] = config["model"] | {"hidden": [512 if isinstance(description.target, Labels) else 256]}
    if is_embedded(config, description.inputs):
        _suit_layers(config, description)
    if is_tuned(config):
        _suit_tuning(config, description)
    elif is_embedded(config, description.inputs):
        _suit_length(config, description, rows, batch_size)


def _suit_layers(config: Config, description: Description) -> None:
    """Dropout would blur a quantity that its inputs give closely. Texts and images alone need much more of it."""
    model, target = dict(config["model"]), type(description.target)
    alone = bool(description.media) and not description.inputs.identity
    if model.get("dropout") is None:
        model["dropout"] = DROPOUT_ALONE.get(target) if alone else 0.0 if target is Quantity else None
    if alone and "model" not in config.chosen():
        model["hidden"] = model["hidden"][:1]
    config.values["model"] = model


def _suit_length(config: Config, description: Description, rows: int, batch_size: int) -> None:
    """A large table needs fewer passes, and n-grams are soon learned.

    The best epoch often comes while the rate is high, and an average of the weights is then much steadier.
    """
    if "epochs" not in config.chosen():
        epochs = config["epochs"] * min(ROWS_FOR_ALL_EPOCHS / rows, 1) ** 0.3
        if any(isinstance(part, Ngrams) for part in description.media):
            epochs = min(max(STEPS_FOR_NGRAMS * batch_size / rows, epochs / 6), epochs)
        elif isinstance(description.target, Labels) and any(isinstance(part, Frozen) for part in description.media):
            epochs *= 3  # each label has few rows
        config.values["epochs"] = math.ceil(epochs)
    averaged = AVERAGED * config["epochs"] * rows / batch_size / config["accumulate"]
    if "ema" not in config.chosen() and averaged > 2:
        config.values["ema"] = round(1 - 1 / averaged, 6)


def _suit_tuning(config: Config, description: Description) -> None:
    if "epochs" not in config.chosen():
        config.values["epochs"] = TUNING_EPOCHS
    optim = config["optim"]
    if not any(str(group["match"]).startswith("backbone") for group in optim["groups"]) and "lr" in optim:
        rates = (float(f"{optim['lr'] * TUNING[part.kind][0]:.3g}") for part in description.media)
        groups = [{"match": f"backbone.{number}", "lr": rate} for number, rate in enumerate(rates)]
        config.values["optim"] = optim | {"groups": [*optim["groups"], *groups]}
