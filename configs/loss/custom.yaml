# Any other, from torch or your own file: loss._target_=file.Loss. Other keys go to its constructor.
_target_: ???
