"""Exact repeats and resumes for the Hugging Face `Trainer`, on any number of processes."""

from dist_repro.errors import missing_extra

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.transformers", "transformers", "transformers") from _error

from dist_repro.integrations.transformers.trainer import ReproTrainer, reproducible

__all__ = ["ReproTrainer", "reproducible"]
