_target_: torch.nn.MSELoss
reduction: mean
