"""`dist-repro verify`: the driver that launches a command, and the agent inside the job."""
