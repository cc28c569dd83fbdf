"""Puts modules on tables in the place of plain ones."""

from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

import stepwire as sw
from stepwire.torch.converting._finding import Found, Stock
from stepwire.torch.modules._embeddings import Embedding, EmbeddingBag, TableModule
from stepwire.torch.modules._weight import Weight


class _Converted(TableModule):
    """The module stays an instance of the plain class, so code that seeks those meets an error."""

    sparse = scale_grad_by_freq = False
    max_norm = None

    def __init__(self, table: sw.Table, old: Stock) -> None:
        nn.Module.__init__(self)
        self._set_up(table, old.padding_idx)
        self.num_embeddings, self.training = old.num_embeddings, old.training
        if isinstance(old, nn.EmbeddingBag):
            self.mode, self.include_last_offset = old.mode, old.include_last_offset

    def reset_parameters(self) -> NoReturn:
        raise RuntimeError(
            f"table {self.table.name!r} cannot be initialised again here; do that before "
            "distribute(), or give it an initializer in table_options"
        )


class ConvertedEmbedding(_Converted, Embedding, nn.Embedding):  # type: ignore[misc]
    pass


class ConvertedEmbeddingBag(_Converted, EmbeddingBag, nn.EmbeddingBag):  # type: ignore[misc]
    pass


def swap_modules(model: Any, found: Found, table: sw.Table) -> Any:
    """Returns the model, which is a new object only if it was itself the embedding."""
    weight = Weight(table).to("cpu" if found.weight.is_meta else found.weight.device)
    weight.to(found.weight.dtype).slot.is_converted = True
    found.weight.register_hook(partial(_refuse_old_weight, table.name))  # type: ignore[no-untyped-call]
    swapped: dict[nn.Module, TableModule] = {}
    for name, old in found.modules.items():
        if old not in swapped:
            kind = ConvertedEmbedding if isinstance(old, nn.Embedding) else ConvertedEmbeddingBag
            swapped[old] = new = kind(table, old)
            new._remote, new._padding_is_stored = weight, not found.weight.is_meta
        if not name:
            return swapped[old]
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent).add_module(child, swapped[old])
    return model


def _refuse_old_weight(table: str, _: Tensor) -> NoReturn:
    raise RuntimeError(
        f"the loss uses the weight that distribute() has replaced by table {table!r}, which would "
        "never be trained; get the module from the model again, after distribute()"
    )
