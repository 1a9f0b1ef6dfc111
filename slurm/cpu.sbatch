#!/bin/bash
# Run a Python program on CPUs. Submit it from the environment that has mpicoll:
#
#   sbatch slurm/cpu.sbatch simulate.py --steps 1000
#   sbatch --nodes=16 --ntasks-per-node=128 --time=4:00:00 slurm/cpu.sbatch simulate.py
#
#SBATCH --job-name=mpicoll
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
# With B:, Slurm signals this script alone, and none of the program's processes.
#SBATCH --signal=B:USR1@90
set -euo pipefail
: "${1:?usage: sbatch cpu.sbatch PROGRAM.py [ARGUMENTS]}"

# module load ...

# Shortly before the time limit, put into the log what each rank is doing.
trap 'python -m mpicoll diagnose --ask || true' USR1

# srun and the library must speak one protocol. SLURM_MPI_TYPE, if set, decides.
eval "$(python -m mpicoll doctor --exports)"
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# Without --kill-on-bad-exit, the peers of a killed rank can wait until the time limit.
launch=(srun --kill-on-bad-exit=1 --cpus-per-task="$OMP_NUM_THREADS" --cpu-bind=cores)

"${launch[@]}" python -m mpicoll doctor
"${launch[@]}" python -u "$@" &
step=$!
# A trap runs only while the shell is in `wait`, which the signal cuts short.
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true
done
wait "$step"
