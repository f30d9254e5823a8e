"""Runs a step that was written for real ranks on virtual ones. Both trainers build on it."""
