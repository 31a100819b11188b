"""A run as one file that needs no trainkit: raw inputs in, probabilities or values out."""

import contextlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.description import Description
from trainkit.data.preprocess import Preprocess
from trainkit.errors import Mistake, RunFailed, import_extra, suggest
from trainkit.files import replacing
from trainkit.jobs.metadata import metadata
from trainkit.jobs.trained import Trained
from trainkit.runs import outputs
from trainkit.training.isolation import isolated
from trainkit.training.predictor import Predictor

CHECKED_BATCHES = (1, 7)
Loaded = Callable[[Tensor], np.ndarray]


class Standalone(nn.Module):
    def __init__(self, predictor: Predictor, dtype: torch.dtype) -> None:
        super().__init__()
        self.preprocess = Preprocess(predictor.description, dtype)
        self.model, self.objective = predictor.model.to(dtype), predictor.objective

    def forward(self, x: Tensor) -> Tensor:
        output = self.objective.shaped(self.model(self.preprocess(x)), x.shape[0])
        return self.objective.answer(output.double() if self.objective.needs_double else output)


def export(trained: Trained, path: str | Path | None, format: str | None) -> Path:
    """Writes the file only after it has been loaded again and has given the original's answers."""
    format = format or ("pt2" if str(path).lower().endswith(".pt2") else "onnx")
    if format not in WRITERS:
        raise Mistake(f"unknown format '{format}'. {suggest(format, WRITERS)}")
    if format == "onnx":
        for package in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(package, "onnx")
    target = Path(path).expanduser() if path else trained.folder.path / f"model.{format}"
    output = outputs.for_export(target, trained.folder) if path else replacing(target, Mistake)
    original, description = trained.plain(), trained.description
    # onnxruntime has no float64 convolution.
    module = Standalone(trained.plain(), torch.float32 if format == "onnx" else original.dtype).eval()
    reference = Standalone(original, original.dtype).eval()
    dtype = module.preprocess.center.dtype if description.center or "int" not in description.raw_dtype else torch.long
    with isolated(), trained.code.importable(), torch.no_grad():
        try:
            # The exporters print their progress, and a failed trace in full.
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                example = (examples(description, 3, dtype),)
                program = torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
                content, loaded = WRITERS[format](program, metadata(description))
                answers = [(x, loaded(x)) for x in (examples(description, rows, dtype) for rows in CHECKED_BATCHES)]
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunFailed(f"this model cannot be exported as {format}: {reason}") from None
        for x, answer in answers:
            expected = reference(x).numpy()
            unit = np.array(description.target_scale or 1) + np.abs(expected - np.array(description.target_center or 0))
            if answer.shape != expected.shape or not (np.abs(answer - expected) <= 2e-3 * unit).all():
                raise RunFailed(f"the {format} model does not give the original's answers at batch size {len(x)}.")
    with output as file:
        file.write(content)
    return target


def examples(description: Description, rows: int, dtype: torch.dtype) -> Tensor:
    """Made-up raw inputs of the usual size, so that no data is needed; for a table, with gaps and unseen categories."""
    random, scaling = torch.Generator().manual_seed(rows), Preprocess(description, torch.float64)
    if description.kind == "table":
        numbers = scaling.center + scaling.scale * torch.randn(rows, len(description.center), generator=random)
        numbers[2:3] = torch.nan
        codes = [torch.randint(-1, width, (rows, 1), generator=random) for width in description.levels]
        return torch.cat([numbers, *codes], 1).to(dtype)
    noise = torch.randn(rows, *description.raw_shape, generator=random)
    return (scaling.center + scaling.scale * noise if description.center else noise.clamp(0, 1)).to(dtype)


def _onnx(program: Any, about: dict[str, Any]) -> tuple[bytes, Loaded]:
    import onnxruntime

    output = "probabilities" if "classes" in about else "values"
    exported = torch.onnx.export(
        program, input_names=["input"], output_names=[output], verbose=False, dynamic_shapes=({0: "batch"},)
    )
    assert exported is not None
    proto = exported.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths in them
    for key, value in about.items():
        proto.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: session.run(None, {"input": x.numpy()})[0]


def _pt2(program: Any, about: dict[str, Any]) -> tuple[bytes, Loaded]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(about)})
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda x: module(x).numpy()


WRITERS = {"onnx": _onnx, "pt2": _pt2}
