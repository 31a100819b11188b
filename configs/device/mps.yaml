type: mps
count: 1  # processes on each machine, one for each GPU
nodes: 1
