_target_: trainkit.models.MLP
hidden: [256, 256]
dropout: 0.1
embedding: 8        # learned features for each numeric column of a table; 0 for none
out_features: null
