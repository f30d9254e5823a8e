#!/usr/bin/env bash
# On each host: NODES=2 NODE_RANK=0 MASTER_ADDR=host0 RANKS=8 launch/torchrun_nodes.sh train.py ARGS...
# The hosts need no shared files, and may take other node ranks when the job is resumed.
exec torchrun --nnodes "${NODES:?}" --node-rank "${NODE_RANK:?}" --nproc-per-node "${RANKS:-gpu}" \
  --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:-29500}" "$@"
