_target_: trainkit.training.schedules.cosine
warmup: 0.0  # share of the steps spent rising to optim.lr
final: 0.0   # the last rate, as a share of optim.lr
