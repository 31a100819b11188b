"""A run as one file that needs no trainkit: raw inputs in, probabilities or values out."""

import contextlib
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkit.config import stored
from trainkit.config.overrides import Override
from trainkit.data.media.encoding import Whole
from trainkit.errors import Mistake, RunFailed, import_extra, suggest
from trainkit.files import replacing
from trainkit.jobs.trained import Trained
from trainkit.runs import outputs
from trainkit.training.isolation import isolated

CHECKED_BATCHES = (1, 7)
Loaded = Callable[..., np.ndarray]


def export(trained: Trained, path: str | Path | None, format: str | None, overrides: Sequence[Override]) -> Path:
    """Writes the file only after it has been loaded again and has given the original's answers."""
    format = format or ("pt2" if str(path).lower().endswith(".pt2") else "onnx")
    if format not in WRITERS:
        raise Mistake(f"unknown format '{format}'. {suggest(format, WRITERS)}")
    if format == "onnx":
        for package in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(package, "onnx")
    target = Path(path).expanduser() if path else trained.folder.path / f"model.{format}"
    output = outputs.for_export(target, trained.folder) if path else replacing(target, Mistake)
    reference, description = trained.plain(), trained.description
    reference.refuse_answers("export it")
    if not (description.inputs.IS_TENSOR or description.media):
        raise Mistake(
            "this run's inputs are several tensors, or vary in shape, so trainkit cannot make up an example to export "
            "it with. In Python, give trainkit.load(RUN).model and an example of your own to torch.export."
        )
    # onnxruntime has no float64 convolution.
    dtype, module = torch.float32 if format == "onnx" else reference.dtype, trained.plain()
    module.model.to(dtype)
    module.preprocess = description.inputs.module(dtype)
    about, names = description.about(), description.input_names()
    stored.changed(trained.config, overrides, ["threshold"])  # refuses any other key
    threshold = trained.with_threshold(overrides, reference).threshold
    about |= {"threshold": threshold} if reference.takes_threshold else {}
    with isolated(), trained.code.importable(), torch.no_grad():
        whole, original = (
            Whole(task, description, kind).eval() for task, kind in ((module, dtype), (reference, reference.dtype))
        )
        try:
            # The exporters print their progress, and a failed trace in full.
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                example = whole.examples(3, dtype)
                axes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in whole.free_axes()]
                program = torch.export.export(whole, example, dynamic_shapes=(tuple(axes),))
                content, loaded = WRITERS[format](program, about, dict(zip(names, whole.free_axes())))
                answers = [(x, loaded(*x)) for x in (whole.examples(rows, dtype) for rows in CHECKED_BATCHES)]
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            advice = " It may work with --format pt2." * (format == "onnx")
            raise RunFailed(f"this model cannot be exported as {format}: {reason}{advice}") from None
        for x, answer in answers:
            expected = original(*x)
            expected, unit = expected.numpy(), reference.tolerance(expected).numpy()
            if answer.shape != expected.shape or not (np.abs(answer - expected) <= 2e-3 * unit).all():
                raise RunFailed(f"the {format} model does not give the original's answers at batch size {len(x[0])}.")
    with output as file:
        file.write(content)
    return target


def _onnx(program: Any, about: dict[str, Any], inputs: dict[str, dict[int, str]]) -> tuple[bytes, Loaded]:
    import onnxruntime

    output = "probabilities" if "classes" in about else "values"
    exported = torch.onnx.export(
        program, input_names=[*inputs], output_names=[output], verbose=False, dynamic_shapes=(*inputs.values(),)
    )
    assert exported is not None
    proto = exported.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths in them
    for key, value in about.items():
        proto.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda *x: session.run(None, {name: each.numpy() for name, each in zip(inputs, x)})[0]


def _pt2(program: Any, about: dict[str, Any], inputs: dict[str, dict[int, str]]) -> tuple[bytes, Loaded]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(about)})
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda *x: module(*x).numpy()


WRITERS = {"onnx": _onnx, "pt2": _pt2}
