# Your own nn.Module: model._target_=net.Net for class Net in ./net.py. Other keys go to its constructor.
_target_: ???
