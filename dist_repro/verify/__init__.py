"""`dist-repro verify`: the driver that launches a command, and the agent inside the job.

`driver.py` orders the checks, `command.py` plans each launch, `stops.py` chooses where to stop, and `resumes.py` stops
and resumes. `saves.py` tells checkpoints from logs, and `products.py` compares the saved files.
"""
