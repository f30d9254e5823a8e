"""Has a `CSVLogger`'s file end as the unbroken run's does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from dist_repro.tensorflow import private_keras


def _loggers(callbacks: Mapping[str, object]) -> dict[str, Any]:
    return {label: one for label, one in callbacks.items() if private_keras.is_instance(one, "callbacks.CSVLogger")}


def _size(logger: Any) -> int:
    return int(tf.io.gfile.stat(logger.filename).length) if tf.io.gfile.exists(logger.filename) else 0


def sizes(callbacks: Mapping[str, object]) -> dict[str, int]:
    return {label: _size(logger) for label, logger in _loggers(callbacks).items()}


@contextmanager
def continued(callbacks: Mapping[str, object], saved: Mapping[str, int], epoch: int) -> Iterator[None]:
    """Begin training in this block. It keeps the files, without the rows from `epoch` on that followed the save."""
    loggers = _loggers(callbacks)
    appending = {label: logger.append for label, logger in loggers.items()}
    for label, logger in loggers.items():
        logger.append = True
        if label in saved and _size(logger) > saved[label]:
            _drop_rows(logger, saved[label], epoch)
    try:
        yield
    finally:
        for label, logger in loggers.items():
            logger.append = appending[label]


def settle_headers(callbacks: Mapping[str, object]) -> None:
    """Call it when the loggers have their saved attributes again."""
    for logger in _loggers(callbacks).values():
        logger.append_header = not _size(logger)


def _drop_rows(logger: Any, size: int, epoch: int) -> None:
    """Rows that do not count on from the epoch are someone else's, and stay."""
    with tf.io.gfile.GFile(logger.filename, "rb") as file:
        text = file.read()
    rows, separator = text[size:].splitlines(keepends=True), logger.sep.encode()
    header = [] if size else [rows.pop(0)]
    if rows and rows[0].startswith(b"%d%s" % (epoch - 1, separator)):  # the save came before the logger's turn
        epoch -= 1
    while rows and rows[0].startswith(b"%d%s" % (epoch, separator)):
        rows, epoch = rows[1:], epoch + 1
    with tf.io.gfile.GFile(logger.filename, "wb") as file:
        file.write(b"".join([text[:size], *(header if rows else ()), *rows]))
