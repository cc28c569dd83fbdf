"""A Keras embedding whose rows live in a stepwire table. Needs Keras 3 on TensorFlow."""

from stepwire.keras._embedding import Embedding
from stepwire.keras._session import session

__all__ = ["Embedding", "session"]
