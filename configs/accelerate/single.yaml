# One process, on a GPU or a CPU. The recipe sets the precision.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
mixed_precision: 'no'
num_machines: 1
num_processes: 1
