"""The code generator, and the pieces that it composes: layers, losses and optimizers.

Samples are the innermost axis: each vector holds one value of a whole block of samples. So a narrow layer still fills
every lane, a piece reads like scalar code, and the weights stay in torch's own layout.
"""
