"""What is true of this process: the step in progress, signals, shutdown, and raw memory."""
