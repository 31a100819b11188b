"""What a data set says of itself. Plain data: a run stores it as data.json, and predicts from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.data.fields import Field, Input, Target

SCORES, PROBABILITIES, UNKNOWN = "scores", "probabilities", "unknown"


@dataclass
class Description:
    source: str  # table, images, arrays, custom, curve or loaders
    inputs: Input
    target: Target
    reading: dict[str, Any] = field(default_factory=dict)  # how the source reads more files of its kind
    # What the model's output is to the target, as a first batch showed.
    output: str = SCORES
    class_axis: int | None = None  # with a class for each position. None: there is one score, for the second class
    members: list[dict[str, Any]] = field(default_factory=list)  # of an ensemble: how each one's target differs

    def with_members(self, targets: list[Target]) -> "Description":
        whole = self.target.stored()
        return replace(self, members=[{k: v for k, v in each.stored().items() if v != whole[k]} for each in targets])

    def each_member(self) -> list["Description"]:
        return [replace(self, target=replace(self.target, **own), members=[]) for own in self.members]

    def sizes(self) -> dict[str, Any]:
        return self.inputs.sizes() | self.target.sizes()

    def about(self) -> dict[str, Any]:
        """An export's metadata."""
        found = self.target.about() | self.inputs.about()
        if self.source != "table":
            return found
        from trainkit.data.tables.metadata import metadata

        return found | metadata(self)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"inputs": self.inputs.stored(), "target": self.target.stored()}

    @staticmethod
    def restored(values: dict[str, Any]) -> "Description":
        inputs, target = (Field.restored(values[name]) for name in ("inputs", "target"))
        reading, members = dict(values["reading"]), list(map(dict, values["members"]))
        return Description(values["source"], inputs, target, reading, values["output"], values["class_axis"], members)
