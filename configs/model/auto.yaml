# Chosen once the data is read: resnet for colour images, lenet for grey ones, else mlp.
_target_: auto
