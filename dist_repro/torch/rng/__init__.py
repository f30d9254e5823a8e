"""torch's generators, on the CPU and on accelerators."""
