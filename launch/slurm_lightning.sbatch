#!/usr/bin/env bash
# sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm_lightning.sbatch train.py ARGS...
# On SIGUSR1, Lightning saves and requeues the job by itself. ReproCallback has all ranks do so after the same batch.
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
exec srun python "$@"
