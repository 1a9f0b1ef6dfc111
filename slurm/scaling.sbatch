#!/bin/bash
# Time mpicoll against hand-written mpi4py on 1, 2, 4, ... nodes, up to the whole allocation.
# The results go to scaling-JOBID/. Arguments are passed on to `python -m mpicoll bench`:
#
#   sbatch --nodes=16 --ntasks-per-node=64 slurm/scaling.sbatch --sizes 8,64KiB,4MiB
#
#SBATCH --job-name=mpicoll-scaling
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
# Neighbours on a node would be timed too.
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

# module load ...

# srun and the library must speak one protocol. SLURM_MPI_TYPE, if set, decides.
eval "$(python -m mpicoll doctor --exports)"
export OMP_NUM_THREADS=1

launch=(srun --kill-on-bad-exit=1 --cpu-bind=cores)
results=scaling-$SLURM_JOB_ID
mkdir -p "$results"
"${launch[@]}" python -m mpicoll doctor | tee "$results/doctor.txt"

counts=()
for ((nodes = 1; nodes < SLURM_JOB_NUM_NODES; nodes *= 2)); do
    counts+=("$nodes")
done
for nodes in "${counts[@]}" "$SLURM_JOB_NUM_NODES"; do
    ranks=$((nodes * SLURM_NTASKS_PER_NODE))
    echo "nodes: $nodes, ranks: $ranks"
    "${launch[@]}" --nodes="$nodes" --ntasks="$ranks" python -m mpicoll bench \
        --cases all_reduce,all_gather_single,all_to_all,halo_exchange \
        --json "$results/nodes-$nodes.json" "$@"
done
