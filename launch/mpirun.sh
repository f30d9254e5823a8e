#!/usr/bin/env bash
# RANKS=3 launch/mpirun.sh train.py ARGS...
# With `-m mpi4py`, a rank that calls sys.exit(1) also ends the job instead of leaving the others waiting.
exec mpirun -np "${RANKS:?}" python -m mpi4py "$@"
