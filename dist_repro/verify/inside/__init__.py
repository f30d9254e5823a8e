"""What runs inside an unchanged script's processes, for `verify`, `replay` and `run --trace`."""
