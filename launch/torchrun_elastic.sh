#!/usr/bin/env bash
# On each host: NODES=1:4 RENDEZVOUS=host0:29400 JOB=my-job RANKS=8 launch/torchrun_elastic.sh train.py ARGS...
# For a script with virtual ranks. When a host leaves or joins, torchrun starts all ranks again on those that are there,
# and run.resume() goes on with the same bits. The rendezvous host must stay. Keep the run's directory on a shared file
# system, or a host that leaves takes its checkpoints along, and the others repeat more steps.

# A store that outlives the ranks would hand init_process_group the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nnodes "${NODES:?}" --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-100}" \
  --rdzv-backend c10d --rdzv-endpoint "${RENDEZVOUS:?}" --rdzv-id "${JOB:?}" \
  --rdzv-conf "last_call_timeout=${WAIT_FOR_MORE:-30}" "$@"
