_target_: trainkit.training.schedules.step
step_size: null  # epochs between cuts; null: a third of the run
gamma: 0.1
