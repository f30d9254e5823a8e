"""Exact training inside other libraries' trainers. Import the module for yours."""
