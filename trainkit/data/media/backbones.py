"""Pretrained encoders from transformers, each as a module from a batch of raw inputs to one vector for each."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from trainkit.data import decode
from trainkit.data.media.hub import EXTRA, POOLING, Files
from trainkit.errors import Mistake, import_extra, listing
from trainkit.startup import slow_imports

PADDING = -1  # among a text's tokens
TOKENS_AT_ONCE = 512  # on a CPU. Texts of about one length go together, so that little of the work is on padding.
SMALLEST_CROP = 0.6  # of a side


@contextmanager
def _transformers(files: Files, what: str) -> Iterator[Any]:
    """It never looks beyond the folder, and what it draws at random for unused layers is forgotten."""
    with slow_imports(), torch.random.fork_rng([]):
        library = import_extra("transformers", EXTRA)
        before, bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        try:
            yield library
        except Mistake:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            reason = "it needs code of its own, which trainkit never runs" if "custom code" in reason else reason
            raise Mistake(f"{what} in {files.folder} cannot be loaded: {reason}") from None
        finally:
            library.logging.set_verbosity(before)
            if bars:
                library.logging.enable_progress_bar()


def _encoder(files: Files, part: str) -> Any:
    """With no layer that its file lacks. Of a model for both texts and images, only `part`."""
    with _transformers(files, "the model") as library:
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        model, loading = library.AutoModel.from_pretrained(files.folder, dtype=torch.float32, **options)
    if absent := [name for name in loading["missing_keys"] if "pooler" not in name and "mask_token" not in name]:
        raise Mistake(f"the model in {files.folder} has no weights for {listing(sorted(absent), 3)}.")
    if any("pooler" in name for name in loading["missing_keys"]):
        model.pooler = None
    return model.get_encoder() if model.config.is_encoder_decoder else getattr(model, part, model)


class TextBackbone(nn.Module):
    """Pools as its own files say, or else takes the mean over the tokens. A gap gives zeros."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self.encoder, pooling = _encoder(files, "text_model"), files.settings(POOLING)
        if self.encoder.main_input_name != "input_ids":
            raise Mistake(f"the model in {files.folder} does not take text.")
        modes = [
            pooling.get("pooling_mode"),
            *(name.removeprefix("pooling_mode_") for name in pooling if pooling[name]),
        ]
        self.pooling = next((kind for kind in ("cls", "max", "last") if str(modes).count(f"'{kind}")), "mean")
        self.pooling = "own" if "clip" in self.encoder.config.model_type else self.pooling
        modules = files.folder / "modules.json"
        self.normalises = modules.exists() and b"Normalize" in modules.read_bytes()
        self.padding = getattr(self.encoder.config, "pad_token_id", None) or 0

    def forward(self, tokens: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._pooled(tokens)
        ordered, order = (tokens != PADDING).sum(1).clamp(min=1).sort(descending=True, stable=True)
        found, start, lengths = [], 0, ordered.tolist()
        while start < len(order):
            count = max(TOKENS_AT_ONCE // lengths[start], 4) if tokens.is_cpu else len(order)
            found.append(self._pooled(tokens[order[start : start + count], : lengths[start]]))
            start += count
        return torch.cat(found)[order.argsort()]

    def _pooled(self, tokens: Tensor) -> Tensor:
        present = tokens != PADDING
        output = self.encoder(
            input_ids=torch.where(present, tokens, self.padding).long(), attention_mask=present.long()
        )
        states, counts = output.last_hidden_state, present.sum(1, keepdim=True)
        if self.pooling == "mean":
            pooled = torch.where(present[..., None], states, 0).sum(1) / counts.clamp(min=1)
        elif self.pooling == "max":
            pooled = torch.where(present[..., None], states, -1e4).amax(1)
        elif self.pooling == "last":
            pooled = states.gather(1, (counts - 1).clamp(min=0)[..., None].expand(-1, 1, states.shape[2]))[:, 0]
        else:
            pooled = states[:, 0] if self.pooling == "cls" else output.pooler_output
        return torch.where(counts > 0, F.normalize(pooled) if self.normalises else pooled, 0)


class Tokenizer:
    def __init__(self, files: Files) -> None:
        with _transformers(files, "the tokenizer") as library:
            self.own = library.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        self.longest = files.longest
        if len(self.own) <= len(self.own.all_special_ids):  # transformers makes one up where there are no files
            raise Mistake(f"{files.folder} has no tokenizer. Save the model's there with save_pretrained.")

    def __call__(self, texts: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray]:
        """(texts, the most tokens that any has), and whether each was cut."""

        def tokens(some: list[str], limit: int) -> list[list[int]]:
            options = {"truncation": True, "max_length": limit, "return_attention_mask": False}
            return self.own(some, **options)["input_ids"] if some else []

        found = [own if text else [] for text, own in zip(texts, tokens([text or "" for text in texts], self.longest))]
        padded, cut = np.full((len(found), max(1, *map(len, found))), PADDING, np.int32), np.zeros(len(found), bool)
        for row, own in enumerate(found):
            padded[row, : len(own)] = own
        full = [row for row, own in enumerate(found) if len(own) == self.longest]
        cut[full] = [len(own) > self.longest for own in tokens([texts[row] or "" for row in full], self.longest + 1)]
        return padded, cut

    def about(self) -> dict[str, Any]:
        own = getattr(self.own, "backend_tokenizer", None)
        return {"tokenizer": own and json.loads(own.to_str()), "longest": self.longest, "padding": PADDING}


class Resizer:
    """A backbone's own processor, in two halves: from a picture to bytes, and the line from those to its inputs."""

    def __init__(self, files: Files) -> None:
        with _transformers(files, "the image processor"):
            # The top-level name of this class asks for torchvision, which the Pillow processors do not need.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            self.own = AutoImageProcessor.from_pretrained(files.folder, trust_remote_code=False, backend="pil")
            black, white = (self._of(Image.new("RGB", (64, 48), colour)) for colour in ("black", "white"))
        self.shape, self.black, self.step = black.shape, black.mean((1, 2)), (white - black).mean((1, 2)) / 255

    def _of(self, picture: Image.Image, **options: Any) -> np.ndarray:
        return np.asarray(self.own(picture, **options)["pixel_values"][0])

    def __call__(self, pictures: Sequence[Any]) -> Iterator[np.ndarray]:
        """In blocks. A gap is black."""

        def as_bytes(picture: Image.Image) -> np.ndarray:
            found = self._of(decode.flattened(picture, {}, "RGB"), do_rescale=False, do_normalize=False)
            if found.shape != self.shape:
                raise Mistake("this backbone's processor gives images of different sizes, and one size is needed")
            return np.rint(found).clip(0, 255)

        return decode.each(pictures, self.shape, as_bytes)

    def about(self) -> dict[str, Any]:
        """What the common processors do: they resize to a `size` or a `shortest` side, and cut the middle out."""
        own, (_, height, width) = self.own, self.shape
        size = {key: value for key, value in dict(own.size).items() if value}
        resize = {"shortest": size["shortest_edge"]} if "shortest_edge" in size else {"size": [*size.values()]}
        if share := getattr(own, "crop_pct", None):
            resize = {"shortest": int(height / share)} if height < 384 else {"size": [height, width]}
        how = decode.described(self.shape, {})
        return {"shape": list(self.shape), **how, **resize, "resample": Image.Resampling(own.resample).name}


class ImageBackbone(nn.Module):
    """Takes bytes. It pools as it was trained to, or else takes its first token. A black image gives zeros."""

    black: Tensor
    step: Tensor

    def __init__(self, files: Files, resizer: Resizer) -> None:
        super().__init__()
        self.encoder = _encoder(files, "vision_model")
        for name in ("black", "step"):
            self.register_buffer(name, torch.from_numpy(getattr(resizer, name)).float()[:, None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.to(self.step.dtype)
        present = x.amax((1, 2, 3))[:, None] > 0
        output = self.encoder(pixel_values=(_cropped(x) if self.training else x) * self.step + self.black)
        pooled, states = getattr(output, "pooler_output", None), output.last_hidden_state
        if pooled is None:
            pooled = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return torch.where(present, pooled.flatten(1), 0)


def _cropped(x: Tensor) -> Tensor:
    """A random part of each, at the same size, and half of them mirrored."""
    side, across, down, mirror = torch.rand(4, len(x), device=x.device, dtype=x.dtype)
    side, none = SMALLEST_CROP + side * (1 - SMALLEST_CROP), torch.zeros_like(side)
    rows = [side * (mirror - 0.5).sign(), none, (2 * across - 1) * (1 - side), none, side, (2 * down - 1) * (1 - side)]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)
