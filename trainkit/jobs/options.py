from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainkit.config.tree import Config
from trainkit.processes import Stop, usable_cores


@dataclass
class Options:
    """How a run is carried out, as against what it is. A sweep sets most of these for its trials."""

    quiet: bool = False
    trust: bool = False
    final: bool = True  # whether to score the test split and draw the pictures
    cores: int = field(default_factory=usable_cores)
    stop: Stop = field(default_factory=Stop)
    prune: Callable[[int, int, float], bool] = lambda epoch, epochs, score: False
    loaded: dict[str, Any] | None = None  # data kept between runs

    @property
    def is_silent(self) -> bool:
        """A sweep's workers are quiet, yet a long wait for features has to be seen."""
        return self.quiet and self.loaded is None

    def cores_each(self, config: Config) -> int:
        return max(1, self.cores // config["device"]["count"])
