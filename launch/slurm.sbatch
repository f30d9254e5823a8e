#!/usr/bin/env bash
# sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm.sbatch train.py ARGS...
# A requeued job runs this script again, and run.resume() picks up the last checkpoint.
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
set -euo pipefail

export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# dist_repro reads SLURM's own variables. These three are for torch's init_process_group.
status=0
srun --kill-on-bad-exit bash -c \
  'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS LOCAL_RANK=$SLURM_LOCALID exec python "$@"' python "$@" || status=$?
# Two minutes before the time limit, SIGUSR1 makes the ranks save and exit with 75.
[ "$status" -ne 75 ] || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
