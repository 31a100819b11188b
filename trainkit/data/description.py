"""What a data set says of itself. Plain data: a run stores it as data.json, and predicts from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.data.fields import Columns, Field, Input, Medium, Mixed, Pixels, Target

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
    media: list[Medium] = field(default_factory=list)  # how each column of texts or images is taken
    read_as: Input | None = None  # the source's own inputs, where `inputs` has the media too

    def with_media(self, parts: list[Medium]) -> "Description":
        read_as = self.read_as or self.inputs
        table = read_as if isinstance(read_as, Columns) else Columns([0], "float32", seen=[])
        blocks = {part.name: part.width for part in parts if not part.IS_TOWER}
        inputs: Input = (flat := replace(table, raw_shape=[table.raw_shape[0] + sum(blocks.values())], blocks=blocks))
        if len(parts) == 1 and isinstance(parts[0], Pixels) and not table.columns:
            inputs = parts[0].image
        elif towers := [part for part in parts if part.IS_TOWER]:
            inputs = Mixed(flat.raw_shape, flat.raw_dtype, table=flat, towers=towers)
        return replace(self, inputs=inputs, read_as=read_as, media=parts)

    def as_read(self) -> "Description":
        return replace(self, inputs=self.read_as or self.inputs, read_as=None)

    def input_names(self) -> list[str]:
        """An export's: for the table's own columns or the one array, if there are any; and then for each medium."""
        if self.source != "table":
            return ["input"]
        taken = ("input", "probabilities", "values")
        return ["input"] * bool(self.as_read().inputs.identity) + [
            part.name + "_" * (part.name in taken) for part in self.media
        ]

    def with_members(self, targets: list[Target]) -> "Description":
        whole = self.target.stored()
        return replace(self, members=[{k: v for k, v in each.stored().items() if v != whole[k]} for each in targets])

    def each_member(self) -> list["Description"]:
        return [replace(self, target=replace(self.target, **own), members=[]) for own in self.members]

    def sizes(self) -> dict[str, Any]:
        return self.inputs.sizes() | self.target.sizes()

    def about(self) -> dict[str, Any]:
        """An export's metadata."""
        found = self.target.about() | self.as_read().inputs.about()
        if self.media:
            names = self.input_names()[-len(self.media) :]
            each = ({"name": p.name, "type": p.kind, "input": name} | p.about() for p, name in zip(self.media, names))
            found = {key: value for key, value in found.items() if key != "image"} | {"media": list(each)}
        if self.source != "table":
            return found
        from trainkit.data.tables.metadata import metadata

        return found | metadata(self.as_read(), found.get("media", []))

    def stored(self) -> dict[str, Any]:
        fields = {"inputs": self.as_read().inputs.stored(), "target": self.target.stored()}
        own = {name: value for name, value in vars(self).items() if name != "read_as"}
        return own | fields | {"media": [part.stored() for part in self.media]}

    @staticmethod
    def restored(values: dict[str, Any]) -> "Description":
        inputs, target = (Field.restored(values[name]) for name in ("inputs", "target"))
        reading, members = dict(values["reading"]), list(map(dict, values["members"]))
        found = Description(values["source"], inputs, target, reading, values["output"], values["class_axis"], members)
        return found.with_media(list(map(Field.restored, values["media"]))) if values["media"] else found
