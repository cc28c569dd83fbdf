"""`keras.layers.Embedding`, on a table."""

from functools import partial
from types import TracebackType
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

import stepwire as sw
from stepwire._runs._versions import check_version
from stepwire.keras import _callers
from stepwire.keras._rows import LearningRate, Rows

_VERSION = "version"


def _share_session(rows: Rows) -> None:
    """A step is atomic for the layers of one model, and for those that one optimizer trains."""
    found = _callers.companions()
    rows.share_session_with(
        each._rows
        for each in found
        if isinstance(each, _Commit) or (isinstance(each, Embedding) and each.trainable)
    )


class _Commit(keras.constraints.Constraint):  # type: ignore[misc]
    """An optimizer calls a weight's constraint once for each step, which is when ours is due."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __call__(self, switch: Any) -> Any:
        if _callers.is_loss_scaled():
            raise ValueError(
                f"the loss is scaled, and the gradients of table {self._rows.table.name!r} would "
                "stay so; use mixed_bfloat16, or compile with auto_scale_loss=False and an "
                "optimizer that does not scale"
            )
        _share_session(self._rows)
        return tf.reshape(tf.numpy_function(self._rows.commit, [], tf.float32), switch.shape)


@keras.saving.register_keras_serializable("stepwire")
class _Mask(keras.Operation):  # type: ignore[misc]
    """A model's graph must have the mask's origin, and `keras.ops.not_equal` takes no strings."""

    def call(self, inputs: Any) -> Any:
        return tf.not_equal(inputs, tf.zeros([], inputs.dtype))

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs.shape, "bool")


@keras.saving.register_keras_serializable("stepwire")
class Embedding(keras.layers.Layer):  # type: ignore[misc]
    """Takes int32, int64 or string keys. The table's own optimizer trains the rows.

    `learning_rate` is a number, or a schedule that is given the session's step; by default the
    table's. `session_options` are those of `Table.session`.
    """

    def __init__(
        self,
        table: sw.Table,
        *,
        mask_zero: bool = False,
        learning_rate: LearningRate = None,
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = None,
        **session_options: Any,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError("stepwire.keras needs TensorFlow; set KERAS_BACKEND=tensorflow")
        if not isinstance(table, sw.Table):
            raise TypeError(f"expected a table from client.table(), not {type(table).__name__}")
        super().__init__(name=name, trainable=trainable, dtype=dtype, autocast=False)
        if self.compute_dtype == "float16":
            raise ValueError(
                "float16 scales the loss, and the rows' gradients would stay scaled; use bfloat16"
            )
        self._rows = Rows(table, session_options)
        self.mask_zero: bool = mask_zero
        self.learning_rate = learning_rate
        self.supports_masking, self.supports_jit = mask_zero, False
        # Gradients reach the rows only by way of this weight, whose value marks the table's step.
        self._switch = self.add_weight(
            shape=(),
            initializer="zeros",
            dtype="float32",
            autocast=False,
            constraint=_Commit(self._rows),
            name="switch",
        )
        self.built = True

    @property
    def table(self) -> sw.Table:
        return self._rows.table

    @property
    def learning_rate(self) -> LearningRate:
        return self._rows.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        self._rows.learning_rate = rate

    def call(self, inputs: Any, training: bool = False) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values, training))
        _check_dtype(inputs.dtype)
        keys, places = tf.unique(tf.reshape(inputs, [-1]))
        if training := bool(training) and self.trainable:
            _share_session(self._rows)
        pull = partial(self._rows.pull, training=training)

        def look_up(switch: Any) -> tuple[Any, Any]:
            def record(gradients: Any) -> Any:
                if not _callers.is_gradient_wanted(self._switch):
                    return tf.zeros_like(switch)
                dense = tf.convert_to_tensor(gradients)
                zero = tf.numpy_function(self._rows.record, [keys, dense], tf.float32)
                return tf.cast(tf.reshape(zero, []), switch.dtype)

            try:
                rows = tf.numpy_function(pull, [keys, switch], tf.float32)
            except sw.StepwireError as failure:  # Keras would keep only the code.
                raise RuntimeError(str(failure)) from failure
            return tf.ensure_shape(rows, [None, self.table.dim]), record

        switch = tf.convert_to_tensor(self._switch)
        rows = tf.custom_gradient(look_up)(switch) if self.trainable else look_up(switch)[0]
        outputs = tf.gather(rows, tf.reshape(places, tf.shape(inputs)))
        outputs.set_shape(self.compute_output_shape(inputs.shape))
        return tf.cast(outputs, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not self.mask_zero:
            return None
        return _Mask()(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.table.dim)

    def compute_output_spec(self, inputs: Any, training: bool = False) -> Any:
        _check_dtype(inputs.dtype)
        shape = self.compute_output_shape(inputs.shape)
        # Keras has ragged inputs from 3.9 on.
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def close(self) -> None:
        """Ends this rank's session, once all its steps are applied. Training opens another."""
        self._rows.collector.end(None)

    def __enter__(self) -> Self:
        self._rows.collector.expect()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._rows.collector.end(cause)

    def save_own_variables(self, store: Any) -> None:
        self._rows.check_mark(self._switch.numpy())
        super().save_own_variables(store)
        self._rows.collector.flush()
        store[_VERSION] = np.frombuffer(self.table.version.encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        self._switch.assign(mark := store["0"][()])
        if _VERSION in store.keys():  # noqa: SIM118
            check_version(self.table, bytes(store[_VERSION][()]).decode())
            self._rows.mark = np.float32(mark)

    def get_config(self) -> dict[str, Any]:
        """The session's options belong to a run, and are left out."""
        rate = keras.saving.serialize_keras_object(self.learning_rate)
        ours = {"table": self.table.name, "mask_zero": self.mask_zero, "learning_rate": rate}
        return {**super().get_config(), **ours}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        name = config["table"]
        table = keras.saving.get_registered_object(name)
        if not isinstance(table, sw.Table):
            raise ValueError(
                f"the layer's rows are in table {name!r}; load the model with "
                f"custom_objects={{{name!r}: client.table({name!r})}}"
            )
        rate = keras.saving.deserialize_keras_object(config["learning_rate"])
        arguments: dict[str, Any] = config | {"table": table, "learning_rate": rate}
        return cls(**arguments)


def _check_dtype(dtype: Any) -> None:
    kind = tf.as_dtype(dtype)
    if not kind.is_integer and kind != tf.string:
        raise TypeError(
            f"keys must be integers or strings, not {kind.name}, which loses large ids; give the "
            "model keras.Input(shape, dtype='int64')"
        )
