_target_: torch.nn.BCEWithLogitsLoss
weight: null  # a number for each label; or balanced, which weighs up the rows that have it
reduction: mean
