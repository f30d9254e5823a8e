"""`init`, and the settings and environment that it establishes."""
