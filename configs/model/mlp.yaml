_target_: trainkit.models.MLP
hidden: [128, 128]
dropout: 0.0
embedding: 16       # soft thresholds for each number in a table; 0 for none
out_features: null
