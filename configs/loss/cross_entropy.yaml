_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
weight: null  # a number for each class, or balanced
reduction: mean
