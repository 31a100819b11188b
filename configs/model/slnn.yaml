_target_: trainkit.models.SLNN
hidden: null        # null: the input's width, at most 512
out_features: null
