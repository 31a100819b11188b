method: tpe
trials: 20
workers: null  # null: one for each usable core or GPU
prune: true
seed: 0        # of the search, not of the runs
space: {}      # swept keys, written as on the command line
