"""Speed-ups whose results equal the plain path's within rounding. Delete this folder, and everything still trains."""

from trainkit.engines.fast.building import engine_for, for_predicting
from trainkit.engines.fast.choices import choose

__all__ = ["choose", "engine_for", "for_predicting"]
