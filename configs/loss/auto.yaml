# Chosen once the data is read: cross_entropy for classes, else mse.
_target_: auto
