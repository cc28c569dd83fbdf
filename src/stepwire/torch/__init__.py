"""PyTorch embeddings whose rows live in stepwire tables. Needs the extra `stepwire[torch]`."""

from stepwire.torch.converting._distribute import distribute
from stepwire.torch.modules._collections import EmbeddingBagCollection, EmbeddingCollection
from stepwire.torch.modules._embeddings import Embedding, EmbeddingBag
from stepwire.torch.modules._prefetch import lookahead, prefetch
from stepwire.torch.training._checkpoints import Checkpoints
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
]
