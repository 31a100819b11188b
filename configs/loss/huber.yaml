_target_: torch.nn.HuberLoss
delta: 1.0
reduction: mean
