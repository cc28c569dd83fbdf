"""A Keras embedding whose rows live in a stepwire table. Needs Keras 3 on TensorFlow."""

from stepwire.keras._embedding import Embedding

__all__ = ["Embedding"]
