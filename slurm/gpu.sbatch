#!/bin/bash
# Run a Python program with one GPU for each rank. The program calls mpicoll.cuda.bind_device()
# before it makes its first CuPy array. Submit it from the environment that has mpicoll and CuPy:
#
#   sbatch slurm/gpu.sbatch gpu/heat.py --steps 1000
#   sbatch --nodes=8 --ntasks-per-node=4 --gpus-per-node=4 slurm/gpu.sbatch simulate.py
#
#SBATCH --job-name=mpicoll-gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
# Not --gpus-per-task, which hides a node's GPUs from each other and can break CUDA IPC in MPI.
#SBATCH --gpus-per-node=2
# One core is for the progress thread.
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
# With B:, Slurm signals this script alone, and none of the program's processes.
#SBATCH --signal=B:USR1@90
set -euo pipefail
: "${1:?usage: sbatch gpu.sbatch PROGRAM.py [ARGUMENTS]}"

# module load ...

# Shortly before the time limit, put into the log what each rank is doing.
trap 'python -m mpicoll diagnose --ask || true' USR1

# Device arrays are staged through the host unless the library's CUDA support is on:
# export OMPI_MCA_opal_cuda_support=true  # Open MPI from conda-forge
# export MPICH_GPU_SUPPORT_ENABLED=1      # Cray MPICH, with mpi4py linked to its GTL library

# srun and the library must speak one protocol. SLURM_MPI_TYPE, if set, decides.
eval "$(python -m mpicoll doctor --exports)"
export OMP_NUM_THREADS=1

# Without --kill-on-bad-exit, the peers of a killed rank can wait until the time limit.
launch=(srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=cores)

"${launch[@]}" python -m mpicoll doctor
"${launch[@]}" python -u "$@" &
step=$!
# A trap runs only while the shell is in `wait`, which the signal cuts short.
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true
done
wait "$step"
