_target_: torch.nn.NLLLoss
weight: null  # a number for each class, or balanced
reduction: mean
