"""One input or target: it fits itself, stores itself, reads raw values and gives its module."""

from trainkit.data.fields.anything import Anything, Unread
from trainkit.data.fields.array import Array, Image
from trainkit.data.fields.backbone import Frozen, Tuned
from trainkit.data.fields.classes import Classes
from trainkit.data.fields.columns import Columns
from trainkit.data.fields.field import Field, Input, Target
from trainkit.data.fields.labels import Labels
from trainkit.data.fields.media import Medium, Ngrams, Pixels
from trainkit.data.fields.mixed import Mixed
from trainkit.data.fields.positions import Positions
from trainkit.data.fields.quantity import Quantity

__all__ = [
    "Anything",
    "Array",
    "Classes",
    "Columns",
    "Field",
    "Frozen",
    "Image",
    "Input",
    "Labels",
    "Medium",
    "Mixed",
    "Ngrams",
    "Pixels",
    "Positions",
    "Quantity",
    "Target",
    "Tuned",
    "Unread",
]
