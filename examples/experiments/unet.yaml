defaults:
  - override /data: custom
  - override /model: custom

data: {_target_: unet.shapes, count: 600, side: 32}
model: {_target_: unet.UNet, width: 8}
optim: {lr: 0.01}
monitor: val/iou
batch_size: 16
epochs: 8
