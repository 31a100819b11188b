"""Sweeps: long-lived workers that take trials from one Optuna journal. `job.py` is the place to start reading."""
