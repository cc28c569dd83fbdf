"""PyTorch embeddings whose rows live in stepwire tables. Needs the extra `stepwire[torch]`."""

from stepwire.torch.checkpoints._checkpoints import Checkpoints
from stepwire.torch.converting._distribute import distribute
from stepwire.torch.converting._to_torch import to_torch
from stepwire.torch.modules._collections import EmbeddingBagCollection, EmbeddingCollection
from stepwire.torch.modules._embeddings import Embedding, EmbeddingBag
from stepwire.torch.modules._prefetch import lookahead, prefetch
from stepwire.torch.training._optimizer import Optimizer

__all__ = [
    "Checkpoints",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Optimizer",
    "distribute",
    "lookahead",
    "prefetch",
    "to_torch",
]
