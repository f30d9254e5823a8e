#!/usr/bin/env bash
# sbatch --nodes 2 --gpus-per-node 8 --export=ALL,RANKS=8 launch/slurm_torchrun.sbatch train.py ARGS...
# torchrun dies of SIGUSR1, and hides the ranks' status. So this script gets the warning, and passes on SIGTERM.
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
set -uo pipefail

host=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
warned=
trap 'warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
srun bash -c 'exec python -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS:-gpu}" \
  --master-addr="$host" --master-port=$((20000 + SLURM_JOB_ID % 10000)) "$@" &
wait $!
status=$?
if [ -n "$warned" ]; then
  wait  # for the ranks' save
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
