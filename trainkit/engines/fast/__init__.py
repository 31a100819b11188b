"""Speed-ups whose results equal the plain path's within rounding. Delete this folder, and everything still trains."""

from trainkit.engines.fast.choices import choose, for_predicting, speed_up

__all__ = ["choose", "for_predicting", "speed_up"]
