"""PyTorch embeddings whose rows live in stepwire tables. Needs the extra `stepwire[torch]`."""

from stepwire.torch._distribute import distribute
from stepwire.torch._embeddings import Embedding, EmbeddingBag
from stepwire.torch._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "distribute"]
