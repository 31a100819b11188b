_target_: trainkit.models.MLP
hidden: [128, 128]
dropout: null       # null: none, but for 0.1 of the embedded inputs of a table of classes or labels
embedding: 16       # thresholds for each number in a table; 0 for none
features: 4         # that are learned from those, for each number
out_features: null
