method: grid
trials: null   # null: every point
workers: null  # null: one for each usable core or GPU
prune: false
seed: 0        # of the search, not of the runs
space: {}      # swept keys, written as on the command line
