_target_: torch.nn.BCEWithLogitsLoss
reduction: mean
