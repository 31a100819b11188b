# Cuts the rate when the monitored metric stalls.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2
min_lr: 0.0
