"""Which of two scores is better. Apart from the metrics themselves, so that a sweep can rank without torch."""

import re
from typing import NamedTuple

# Words in a metric's name that say which way it goes.
LOWER = r"loss|err(or)?|r?mse|mae|mape|l[12]|nll|bce|ce|kld?|recon(struction)?|perplexity|ppl|fid|[wc]er|distance"
HIGHER = r"acc(uracy)?|top\d+|f1|au(ro)?c|r2|m?iou|dice|jaccard|precision|recall|psnr|ssim|bleu|m?ap|kappa|mcc|elbo"


def direction(name: str) -> str | None:
    words = re.split(r"[^a-z0-9]+", name.lower())
    found = [mode for mode, known in (("min", LOWER), ("max", HIGHER)) if any(re.fullmatch(known, w) for w in words)]
    return "min" if "loss" in words else found[0] if len(found) == 1 else None


class Monitor(NamedTuple):
    name: str  # empty if nothing picks an epoch, so that the last is kept
    mode: str = "min"

    @property
    def split(self) -> str:
        return self.name.partition("/")[0]

    def key(self, scores: dict[str, float]) -> tuple[float, float]:
        """Sorts scores from best to worst. Ties go to the lower loss."""
        return scores[self.name] * (-1 if self.mode == "max" else 1), scores.get(f"{self.split}/loss", 0)
