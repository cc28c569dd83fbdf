"""What Keras and TensorFlow tell a layer in no other way, found among the callers' variables."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_loss_scaled() -> bool:
    """Whether the optimizer that is applying gradients has had the loss multiplied."""
    appliers = (frame for frame in _frames() if "apply" in frame.f_code.co_name)
    optimizers = (frame.f_locals.get("self") for frame in appliers)
    return any(
        isinstance(each, keras.optimizers.LossScaleOptimizer)
        or getattr(each, "loss_scale_factor", None) not in (None, 1)
        for each in optimizers
    )


def companions() -> Iterator[Any]:
    """The layers of the models that are running, and the constraints of an applying optimizer."""
    callers = {id(each): each for frame in _frames() if (each := _self_of(frame)) is not None}
    for each in callers.values():
        if isinstance(each, keras.layers.Layer):
            yield from each._flatten_layers()
        else:
            yield from (getattr(v, "constraint", None) for v in each._trainable_variables)


def _self_of(frame: FrameType) -> Any:
    found = frame.f_locals.get("self") if frame.f_code.co_name in ("__call__", "apply") else None
    return found if isinstance(found, keras.layers.Layer | keras.optimizers.Optimizer) else None


def is_gradient_wanted(variable: Any) -> bool:
    """A tape runs every backward function that it has, whichever variables it is asked about."""
    for frame in _frames():
        if frame.f_code.co_name == "gradient" and "flat_sources" in frame.f_locals:
            asked = frame.f_locals["sources"]
            sources = [getattr(each, "_value", each) for each in keras.tree.flatten(asked)]
            return any(each is variable.value for each in sources)
    return True
