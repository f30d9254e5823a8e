"""TensorFlow and Keras support: batches, `fit`, and generators outside a `Run`."""

# TensorFlow must finish loading first: after `init`, importing it calls back into this package.
try:
    import tensorflow as _tensorflow  # noqa: F401
except ModuleNotFoundError as _error:
    from dist_repro.errors import missing_extra

    raise missing_extra("dist_repro.tensorflow", "tensorflow", "tensorflow") from _error

from dist_repro.tensorflow.data.batches import Batches
from dist_repro.tensorflow.fitting import fit
from dist_repro.tensorflow.seed_variables import track

__all__ = ["Batches", "fit", "track"]
