"""The run folder: its format, its lock, its checkpoints, and whether it may be trusted."""
