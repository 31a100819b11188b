_target_: trainkit.models.LeNet
out_features: null  # null: from the data
