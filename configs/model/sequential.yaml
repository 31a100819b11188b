# Input sizes are inferred, and the last layer's out_features comes from the data.
_target_: trainkit.models.Sequential
layers:
  - {_target_: torch.nn.Flatten}
  - {_target_: torch.nn.Linear, out_features: 128}
  - {_target_: torch.nn.ReLU}
  - {_target_: torch.nn.Linear}
out_features: null
