#!/usr/bin/env bash
# RANKS=3 launch/torchrun_restarts.sh train.py ARGS...
# When a rank dies, torchrun starts all ranks again, and run.resume() picks up the last checkpoint.

# A store that outlives the ranks would hand init_process_group the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-3}" "$@"
