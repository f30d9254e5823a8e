"""A stateless form of each of TensorFlow's stateful random ops.

Each takes a seed tensor and then the stateful op's arguments, under the same names, and has the same distribution.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

_raw = tf.raw_ops


def _same(op: Callable[..., object]) -> Callable[..., object]:
    """For a stateless op that differs only in its seed."""
    return lambda seed, **arguments: op(seed=seed, **arguments)


def _shuffle(seed: tf.Tensor, value: object) -> tf.Tensor:
    """By sorting, since XLA has no kernel for TensorFlow's stateless shuffle."""
    rows = tf.convert_to_tensor(value)
    if rows.shape.rank == 0:
        return rows
    count = tf.shape(rows)[0]
    ranks = _raw.StatelessRandomUniformInt(shape=[count], seed=seed, minval=0, maxval=tf.int32.max)
    return tf.stop_gradient(tf.ensure_shape(tf.gather(rows, tf.math.top_k(ranks, count).indices), rows.shape))


def _for_each(shape: object, parameter: tf.Tensor) -> tf.Tensor:
    """The shape that stateless ops ask for, where stateful ones draw `shape` samples for each parameter."""
    samples = tf.convert_to_tensor(shape, dtype_hint=tf.int32)
    return tf.concat([samples, tf.shape(parameter, samples.dtype)], 0)


def _gamma(seed: tf.Tensor, shape: object, alpha: tf.Tensor) -> tf.Tensor:
    return _raw.StatelessRandomGammaV2(shape=_for_each(shape, alpha), seed=seed, alpha=alpha)


def _poisson(seed: tf.Tensor, shape: object, rate: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
    return _raw.StatelessRandomPoisson(shape=_for_each(shape, rate), seed=seed, lam=rate, dtype=dtype)


def _bounded_normal(seed: tf.Tensor, shape: tf.Tensor, **parameters: tf.Tensor) -> tf.Tensor:
    """The stateful op's parameters run along the first axis, and have no gradient."""
    shape = tf.convert_to_tensor(shape, dtype_hint=tf.int32)
    given = {name: tf.broadcast_to(value, shape[:1]) for name, value in parameters.items()}
    columns = _raw.StatelessParameterizedTruncatedNormal(
        shape=[tf.reduce_prod(shape[1:]), shape[0]], seed=seed, stddevs=given.pop("stdevs"), **given
    )
    return tf.stop_gradient(tf.reshape(tf.transpose(columns), shape))


def _bounding_box(seed: tf.Tensor, min_object_covered: object = 0.1, **arguments: object) -> object:
    return _raw.StatelessSampleDistortedBoundingBox(seed=seed, min_object_covered=min_object_covered, **arguments)


# Candidate samplers, as in `tf.nn.nce_loss` and `tf.nn.sampled_softmax_loss`


def _candidates(
    seed: tf.Tensor,
    quantile: Callable[[tf.Tensor], tf.Tensor],
    probability: Callable[[tf.Tensor], tf.Tensor],
    classes: int,
    *,
    true_classes: object,
    num_true: int,
    num_sampled: int,
    unique: bool,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the sampled classes, and the expected counts of the true and of the sampled ones.

    `quantile` maps numbers in [0, 1) to classes. Unique ones are drawn until there are enough.
    """
    if unique and num_sampled > classes:
        raise ValueError(f"Sampler's range is too small: {num_sampled} unique candidates from {classes} classes.")

    def draw(count: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform([count], seed, dtype=tf.float64)
        return tf.cast(quantile(uniform), tf.int64)

    tries = tf.constant(num_sampled)
    if unique:  # a longer draw begins with the shorter one
        (count,) = tf.while_loop(lambda n: tf.size(tf.unique(draw(n)).y) < num_sampled, lambda n: [2 * n], [2 * tries])
        sampled, places = tf.unique(draw(count))
        tries = tf.argmax(places >= num_sampled - 1, output_type=tf.int32) + 1
    else:
        sampled = draw(tries)
    sampled = tf.ensure_shape(sampled[:num_sampled], [num_sampled])

    def expected(of_classes: tf.Tensor) -> tf.Tensor:
        each = probability(of_classes)
        with_rejections = -tf.math.expm1(tf.cast(tries, tf.float64) * tf.math.log1p(-each))
        return tf.cast(tf.where(tries == num_sampled, each * num_sampled, with_rejections), tf.float32)

    true = tf.ensure_shape(tf.convert_to_tensor(true_classes, tf.int64), [None, num_true])
    return sampled, expected(true), expected(sampled)


def _uniform_candidates(seed: tf.Tensor, range_max: int, **arguments: Any) -> object:
    def probability(classes: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(classes, tf.float64) / range_max

    return _candidates(seed, lambda uniform: uniform * range_max, probability, range_max, **arguments)


def _log_uniform_candidates(seed: tf.Tensor, range_max: int, **arguments: Any) -> object:
    log_range = np.log1p(range_max)

    def quantile(uniform: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.math.expm1(uniform * log_range), range_max - 1)

    def probability(classes: tf.Tensor) -> tf.Tensor:
        return tf.math.log1p(1 / (tf.cast(classes, tf.float64) + 1)) / log_range

    return _candidates(seed, quantile, probability, range_max, **arguments)


def _fixed_candidates(
    seed: tf.Tensor,
    range_max: int,
    vocab_file: str = "",
    distortion: float = 1,
    num_reserved_ids: int = 0,
    num_shards: int = 1,
    shard: int = 0,
    unigrams: Any = (),
    **arguments: Any,
) -> object:
    if vocab_file:
        with tf.io.gfile.GFile(vocab_file, "rb") as lines:
            unigrams = [float(line.rpartition(b",")[2]) for line in lines if line.strip()]
    weights = np.concatenate([np.zeros(num_reserved_ids), np.asarray(unigrams, float) ** distortion])[shard::num_shards]
    if len(weights) != range_max:
        raise ValueError(f"range_max is {range_max}, and the sampler has {len(weights)} weights.")
    totals = np.cumsum(weights)

    def quantile(uniform: tf.Tensor) -> tf.Tensor:
        return tf.searchsorted(totals / totals[-1], uniform, side="right")

    def probability(classes: tf.Tensor) -> tf.Tensor:
        return tf.gather(weights / totals[-1], classes)

    return _candidates(seed, quantile, probability, int(np.count_nonzero(weights)), **arguments)


#: By op, the function by which TensorFlow makes it, and its stateless form.
FORMS: dict[str, tuple[str, Callable[..., object]]] = {
    "RandomUniform": ("gen_random_ops.random_uniform", _same(_raw.StatelessRandomUniform)),
    "RandomUniformInt": ("gen_random_ops.random_uniform_int", _same(_raw.StatelessRandomUniformInt)),
    "RandomStandardNormal": ("gen_random_ops.random_standard_normal", _same(_raw.StatelessRandomNormal)),
    "TruncatedNormal": ("gen_random_ops.truncated_normal", _same(_raw.StatelessTruncatedNormal)),
    "ParameterizedTruncatedNormal": ("gen_random_ops.parameterized_truncated_normal", _bounded_normal),
    "Multinomial": ("gen_random_ops.multinomial", _same(_raw.StatelessMultinomial)),
    "RandomShuffle": ("gen_random_ops.random_shuffle", _shuffle),
    "RandomGamma": ("gen_random_ops.random_gamma", _gamma),
    "RandomPoissonV2": ("gen_random_ops.random_poisson_v2", _poisson),
    "SampleDistortedBoundingBox": ("gen_image_ops.sample_distorted_bounding_box", _bounding_box),
    "SampleDistortedBoundingBoxV2": ("gen_image_ops.sample_distorted_bounding_box_v2", _bounding_box),
    "UniformCandidateSampler": ("gen_candidate_sampling_ops.uniform_candidate_sampler", _uniform_candidates),
    "LogUniformCandidateSampler": ("gen_candidate_sampling_ops.log_uniform_candidate_sampler", _log_uniform_candidates),
    "FixedUnigramCandidateSampler": ("gen_candidate_sampling_ops.fixed_unigram_candidate_sampler", _fixed_candidates),
}
