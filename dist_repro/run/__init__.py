"""`Run`: a stepper, and the observers that trace, save and stop it.

A step, in `for batch in run.steps(loader)`:

1. `loops.py` fetches a batch. `data/passes.py` notes that it is handed out, but the position does not move yet.
2. `core.py` lists who sees the step. The destination makes any save that has waited, `tracer.py` opens a record, and
   every global generator is keyed for this step.
3. The user's code runs. Unless it raises, the step counts, and the position moves.
4. The tracer writes its record, and compares it with any earlier record of this step.
5. `directory.py` comes last. It looks for a request to stop, and decides whether to save.

A save:

1. `state/registry.py` reads each entry, and `state/attributes.py` finds what else has changed in it.
2. `recording.py` describes where the loops stand. `selection.py` takes the variables that the code can still read, and
   `state/search.py` finds what training has changed in them.
3. `checkpointer.py` has the ranks compare their weights. Each then sends rank 0 the parts of its tree that differ.
4. `checkpoint/writing.py` writes the files and commits them. Only then are older checkpoints pruned.

A resume:

1. `starting_point.py` chooses the checkpoint, and `checkpoint/upgrade.py` brings an older one to today's form.
2. `state/restoring.py` checks on all ranks that every entry fits. Only then does it load them, and read them back.
3. The script runs on. `guide.py` gets control at each `run.epochs`, `run.steps`, fetch and step, and `way_back.py`
   decides whether the script has reached the saved point. Loops that were finished get no items.
4. There `reentry.py` undoes what has happened to `state` since the load, and puts the variables back.
5. The tracer compares each repeated step with its first record. `differences.py` stops all ranks if anything differs.
"""
