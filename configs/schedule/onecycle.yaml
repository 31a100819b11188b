_target_: trainkit.training.schedules.onecycle
warmup: 0.3  # share of the steps spent rising to optim.lr
