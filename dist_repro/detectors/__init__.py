"""Warnings for loops that may not resume exactly. The core knows them only as `run.interfaces.Detector`."""
