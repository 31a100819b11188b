"""Which field an array of targets is."""

from dataclasses import dataclass, replace

import numpy as np

from trainkit.data.fields import Classes, Input, Labels, Positions, Quantity, Target
from trainkit.data.fields.classes import MAX_CLASSES, labels_in
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake, listing

CLASSIFICATION, MULTILABEL, REGRESSION = Classes.TASK, Labels.TASK, Quantity.TASK
FEW = 20  # a target with up to this many whole numbers is taken for classes
VOID = 255  # in masks
MOST_IN_A_MASK = 200  # classes. With more values, it is a picture.


@dataclass(frozen=True)
class Purpose:
    """What the rest of a config says of the target, for where its values leave that open."""

    task: str | None = None  # data.task
    loss_suits: str | None = None  # the task that the chosen loss is made for
    ignore_index: int | None = -100
    own_model: bool = False
    own_loss: bool = False
    untouched: bool = False  # whether the user's own code takes whole batches
    reads_text: bool = False  # whether the model knows language, and so may find what n-grams do not

    def as_stored(self, splitter: Splitter) -> "Purpose":
        """A stored run never infers again."""
        if not splitter.kept or not (target := splitter.kept.description.target).TASK:
            return self
        return replace(self, task=target.TASK, ignore_index=target.ignored)


def describe(ys: list[np.ndarray], inputs: Input, purpose: Purpose) -> Target:
    if any(y.ndim == 0 for y in ys) or len({y.shape[1:] for y in ys}) > 1:
        raise Mistake(
            f"the targets have shapes {listing(y.shape for y in ys)}, but need one row for each input, all alike."
        )
    y, task = np.concatenate(ys), purpose.task
    names = ["y"] if y.size == len(y) else [f"y{index}" for index in range(y[0].size)]
    labels = None if task in (REGRESSION, MULTILABEL) else labels_in(y)
    if labels is not None:
        values, ignored = _without_ignored(np.unique(labels), purpose)
        # Images labelled 0, 1, 2 and so on are classes however many there are.
        numbered = inputs.IS_IMAGE and y.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values)))
        wanted = len(values) <= FEW or numbered or y.size > len(y) or purpose.loss_suits == CLASSIFICATION
        if task or values.dtype.kind in "bUS" or (values.dtype.kind in "iu" and wanted):
            _refuse_count(len(values))
            dtype = y.dtype.name if values.dtype.kind in "iu" else None
            return Classes(classes=values.astype(str).tolist(), ignored=ignored, shape=list(y.shape[1:]), dtype=dtype)
    elif has_positions(y, inputs, purpose):
        return positions(np.unique(y), y, purpose)
    elif task == MULTILABEL or (not task and y.ndim == 2 and purpose.loss_suits != REGRESSION and _is_binary(y)):
        return Labels(names, names)
    if task == CLASSIFICATION or y.dtype.kind not in "biuf":
        raise Mistake(f"targets of shape {y.shape} and type {y.dtype} do not suit {task or 'any task'}.")
    return Quantity(names, shape=list(y.shape[1:]))


def has_positions(y: np.ndarray, inputs: Input, purpose: Purpose, ragged: bool = False) -> bool:
    """Whether `y`, which may be a sample, holds a class for each position. `ragged`: its length varies by batch."""
    suits, task = purpose.loss_suits, purpose.task
    if y.dtype.kind not in "biuf" or task in (REGRESSION, MULTILABEL) or (not task and suits == REGRESSION):
        return False
    if not ragged and (y.ndim < 2 or labels_in(y) is not None):
        return False
    values = _without_ignored(np.unique(y), purpose)[0]
    binary, sides = _is_binary(values), [side for side in y.shape[1:] if side > 1]
    if y.dtype.kind == "f" and not (binary or (task and (values == np.rint(values)).all())):
        return False
    if task or ragged or suits == CLASSIFICATION:
        return True
    if len(sides) > 1:
        return (binary and suits == MULTILABEL) or (purpose.own_model and len(values) <= MOST_IN_A_MASK)
    tokens = getattr(inputs, "whole", False) or "int" in inputs.raw_dtype
    along = sides[0] in inputs.raw_shape and (tokens or len(inputs.raw_shape) == 2)
    return purpose.own_model and along and values.min(initial=0) >= 0


def positions(values: np.ndarray, sample: np.ndarray, purpose: Purpose) -> Positions:
    """`values` are the distinct labels."""
    ignored, axes = purpose.ignore_index, max(sum(side > 1 for side in sample.shape[1:]), 1)
    exclusive = sample.ndim > 3 and sample.shape[1] > 1 and _is_binary(values) and (sample.sum(1) == 1).all()
    if exclusive and purpose.loss_suits != MULTILABEL:
        return Positions(count=sample.shape[1], axes=axes - 1, one_hot=True)
    others = values[values != VOID]
    if axes > 1 and ignored != VOID and VOID in values and others.max(initial=0) < MOST_IN_A_MASK:
        if not purpose.own_loss or others.max(initial=0) == 0:
            raise Mistake(
                f"the masks have the label {VOID} beside {listing(others.astype(int), 4)}. If it marks pixels to leave "
                f"out, set loss=cross_entropy +loss.ignore_index={VOID}. If it means 1, divide the masks by it."
            )
        ignored = VOID
    count = max(int(values[values != ignored].max(initial=0)) + 1, 2)
    _refuse_count(count)
    return Positions(count=count, axes=axes, ignored=ignored)


def _without_ignored(values: np.ndarray, purpose: Purpose) -> tuple[np.ndarray, int | None]:
    """The loss's ignore_index is no class if it lies outside the others, as -100 and 255 do."""
    ignored = purpose.ignore_index
    if values.dtype.kind not in "iuf" or ignored is None or ignored not in values:
        return values, None
    others = values[values != ignored]
    return (others, ignored) if ignored < 0 or ignored > others.max(initial=0) + 1 else (values, None)


def _is_binary(y: np.ndarray) -> bool:
    return y.dtype.kind in "biuf" and bool(np.isin(y, (0, 1)).all())


def _refuse_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise Mistake(f"the targets have {count:,} classes, and from 2 to {MAX_CLASSES:,} are needed.")
