#!/usr/bin/env bash
# RANKS=3 launch/horovodrun.sh train.py ARGS...
# Turning fusion off here also covers scripts that call hvd.init() before dist_repro.init().
exec horovodrun -np "${RANKS:?}" --fusion-threshold-mb 0 python "$@"
