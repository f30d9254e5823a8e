"""This folder goes on PYTHONPATH, so Python runs its sitecustomize at start-up."""
