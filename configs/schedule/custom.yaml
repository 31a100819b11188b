# Any other, from torch or your own file: schedule._target_=file.Scheduler. Other keys go to its constructor.
_target_: ???
