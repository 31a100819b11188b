_target_: torch.nn.NLLLoss
weight: null  # a number for each class
reduction: mean
