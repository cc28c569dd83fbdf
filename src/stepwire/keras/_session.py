"""Gives a model's session its options, and its end."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from stepwire.keras._embedding import Embedding
from stepwire.keras._step_collector import StepCollector


@contextlib.contextmanager
def session(model: keras.layers.Layer, **session_options: Any) -> Iterator[None]:
    """Within the block, each step of the model is applied to all its tables or to none.

    `session_options` are those of `Client.session`. The block's end closes the session, and an
    exception aborts it.
    """
    layers = [each for each in model._flatten_layers() if isinstance(each, Embedding)]
    if not layers:
        raise ValueError("the model has no table; use stepwire.keras.Embedding in it")
    all_rows = [layer._rows for layer in layers]
    own_collectors = [rows.collector for rows in all_rows]
    for layer, own in zip(layers, own_collectors, strict=True):
        if own.options or own.is_open:
            raise ValueError(
                f"layer {layer.name!r} has a session of its own; give the options to session() "
                "alone, and close() a layer that has trained"
            )
    shared = StepCollector(all_rows, session_options)
    shared.is_fixed = True
    try:
        for rows in all_rows:
            rows.collector = shared
        yield
    except BaseException as cause:
        shared.end(cause)
        raise
    else:
        shared.end(None)
    finally:
        for rows, own in zip(all_rows, own_collectors, strict=True):
            rows.collector = own
