"""Runs one job under each tool, breaks it in each way, and reports what stayed exact."""
