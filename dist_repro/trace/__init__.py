"""Fingerprints of each step, their files, and where two runs part.

Each launch of a run is an attempt, and writes files named `<attempt>-<first step>`. From its first step on, an attempt
supersedes the earlier ones. So a resume holds its lines in memory, up to 4 MiB, until its repeated steps have passed.
In an object store, the lines are uploaded at each save, after each of the next two steps, at exit, and at 4 MiB.

`lines.py` has the form of a line. A last line without its newline is ignored. A `.steps` file begins with a `Header`.
Each further line has the step, the batch, the generators by library, the gradients and the logged values, with null
for what was not traced. A line of an `.events` file is `[step, {kind: {name: value}}]`, with these kinds:

    between             Values that were logged before that step
    saved               Followed by any tags: a digest of each entry, at a `run.save()` before that step
    before, after       A digest of each entry, as the step begins and as it ends
    before fetching     The same, as the step's batch is asked for
    outputs, backward   Fingerprints of modules' outputs and of gradients, in the order in which they were computed
    weights             Digests of what the replicas must have in common
    after weights       A fingerprint of each entry's arrays, after a step that a resume may repeat
    checkpoint          A mark that a save was made. It is not compared.
    accepted            A mark that the resume at that step was not required to be exact. It is not compared.
    notes               Warnings that may explain a divergence

A tensor's fingerprint is XXH3-64 of its bytes. On a GPU, its 64-bit words are first added up in at most 256 columns.
That notices any rounding difference, but not 2 KiB blocks that have only swapped places.

The trace of a script without a `Run` has `watched` in its header, and no seed. `before` and `after` are taken around
each optimizer update, and `saved end` as the process exits. An `evidence` event holds the generators' positions, which
of them were drawn from, and the loader's position. It helps to name a cause, and is not compared.
"""
