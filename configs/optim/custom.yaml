# Any other, from torch or your own file: optim._target_=file.Optimizer. Other keys go to its constructor.
_target_: ???
