_target_: trainkit.models.ResNet
width: 16           # channels in the first stage; each later stage doubles them
blocks: [1, 1, 1]   # residual blocks in each stage; [3, 3, 3] is ResNet-20
out_features: null
