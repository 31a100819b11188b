"""Whole jobs, from a config or a run folder to a result. `train.py` is the place to start reading."""
