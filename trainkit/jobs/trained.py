"""A stored run put to use: evaluate and predict."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from trainkit import console
from trainkit.config import stored
from trainkit.config.overrides import Override
from trainkit.config.parts import build_predictor, load_data
from trainkit.config.tree import Config
from trainkit.config.usercode import UserCode
from trainkit.data.dataset import Inputs
from trainkit.data.inputs import read_inputs
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.jobs.predictions import Predictions
from trainkit.runs import checkpoints, kept
from trainkit.runs.folder import RunFolder
from trainkit.training import devices, speed
from trainkit.training.isolation import isolated
from trainkit.training.predictor import Predictor

WHERE = ("data.path", "data.test_path")
READING = ("data.missing", "data.encoding", "data.decimal", "data.dayfirst", "data.sheet", "data.header")


class Trained:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.config, self.code = folder, config, UserCode(config)
        self.description = kept.description(folder)

    def plain(self, device: str = "cpu") -> Predictor:
        """A new copy of the model with its best weights, and none of the speed-ups."""
        weights = checkpoints.best_weights(self.folder)
        with isolated(), self.code.importable():
            chosen = devices.choose(device, str(self.config["precision"]))
            predictor = build_predictor(self.config, self.description, chosen, self.folder.record.get("batch_size", 1))
        try:
            predictor.model.load_state_dict(checkpoints.without_masks(weights, predictor.model))
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise Mistake(f"{shown(self.folder.best)} does not fit the model in config.yaml: {reason}") from None
        predictor.model.eval()
        return predictor

    @cached_property
    def predictor(self) -> Predictor:
        return self.plain("cpu" if self.config["device"]["type"] == "cpu" else "auto")

    def predict(self, source: Any, overrides: Sequence[Override] = ()) -> Predictions:
        inputs = self._read(source, overrides, labelled=False)
        with isolated(), self.code.importable():
            predictor = speed.for_predicting(self.predictor, len(inputs.x), self.config["fast"])
            return Predictions(self.description, inputs, predictor.answers(inputs.split())[0].numpy())

    def evaluate(self, source: Any = None, overrides: Sequence[Override] = ()) -> dict[str, float]:
        with isolated(), self.code.importable():
            if chosen := self.folder.speed:
                torch.set_num_threads(chosen["threads"])  # the same threads give the same last digits
            if source is not None:
                return self.predictor.score(self._read(source, overrides, labelled=True).split(), "test")
            try:
                data = load_data(stored.changed(self.config, overrides, WHERE)[0])
            except Mistake as mistake:
                mistake.add_note(
                    "A run keeps no copy of its data. If that has moved, add data.path=NEW; or give INPUT."
                )
                raise
            name = list(data.splits)[-1]
            if name != "test":
                console.say(f"this run has no test split, so these scores are of its {name} split")
            return self.predictor.score(data.splits[name], name)

    def _read(self, source: Any, overrides: Sequence[Override], labelled: bool) -> Inputs:
        config, changes = stored.changed(self.config, overrides, READING)
        reading = copy.deepcopy(self.description.reading)
        for name in (key.removeprefix("data.") for key in changes):
            value = config["data"][name]
            reading[name] = [value] if name == "missing" and isinstance(value, str) else value
        inputs = read_inputs(replace(self.description, reading=reading), source, labelled)
        for note in inputs.notes:
            console.say(note)
        return inputs
