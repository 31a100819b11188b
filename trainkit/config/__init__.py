"""Compose, validate and build: the only code that sees Hydra or OmegaConf."""
