"""`dist-repro doctor`: settings that undermine determinism."""
