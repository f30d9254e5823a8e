#!/usr/bin/env bash
# RANKS=3 launch/horovodrun.sh train.py ARGS...
# Fusing only fixed groups here also covers scripts that call hvd.init() before dist_repro.init().
export HOROVOD_DISABLE_GROUP_FUSION=1
exec horovodrun -np "${RANKS:?}" --fusion-threshold-mb 128 python "$@"
