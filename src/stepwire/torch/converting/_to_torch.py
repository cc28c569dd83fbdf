"""The way back: a plain copy of a model, with the rows of its tables."""

import copy
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from stepwire.torch.converting._swapping import PLAIN
from stepwire.torch.modules._collections import Collection
from stepwire.torch.modules._embeddings import TableModule
from stepwire.torch.modules._weight import SHARES_ROWS, weights_of
from stepwire.torch.modules._weight_user import WeightUser
from stepwire.torch.training._parameters import ServerParameters
from stepwire.torch.training._wrappers import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)


def to_torch(model: _Model, num_embeddings: Mapping[str, int] | None = None) -> _Model:
    """A copy of the model that needs neither the servers nor stepwire.

    Each table gives the rows of ids 0 to its module's `num_embeddings` - 1. `num_embeddings` has
    that number, by the table's name, for a module that was built by hand or is to have another.
    """
    inner, sizes = unwrapped(model), dict(num_embeddings or {})
    if unknown := sizes.keys() - {each.name for each in weights_of(inner)}:
        raise ValueError(f"num_embeddings has {min(unknown)!r}, which is no table of the model")
    paddings: dict[str, object] = {}
    for module in inner.modules():
        if isinstance(module, Collection) and "_as_converted" not in vars(module):
            raise ValueError(
                f"a collection that was built by hand, as for {module.names[0]!r}, has no plain "
                "namesake; build the model with TorchRec's, and convert it with distribute()"
            )
        if not isinstance(module, TableModule):
            continue
        name, padding = module._remote.name, module.padding_idx
        if type(module) in PLAIN:
            sizes.setdefault(name, vars(module)["num_embeddings"])
        elif name not in sizes:
            raise ValueError(
                f"table {name!r} has no bound on its ids; give num_embeddings={{{name!r}: n}}"
            )
        elif paddings.setdefault(name, padding) != padding:
            raise ValueError(
                f"the modules on table {name!r} differ in their padding_idx, so no one weight "
                "serves them; copy each with module.to_torch()"
            )
    for parameters in ServerParameters.of(inner):
        parameters.renew()
    weights = {each.name: each.as_parameter(sizes[each.name]) for each in weights_of(inner)}
    twin = copy.deepcopy(inner, {SHARES_ROWS: True})
    for module in list(twin.modules()):
        for parameters in ServerParameters.of(module):
            parameters.detach_from(module)
        if isinstance(module, WeightUser):
            _make_plain(module, weights[module._remote.name])
    if "torchrec" in sys.modules:
        from stepwire.torch.converting._torchrec import revert_collections

        revert_collections(twin)
    return twin  # type: ignore[return-value]


def _make_plain(module: Any, weight: nn.Parameter) -> None:
    fields = vars(module)
    if type(module) in PLAIN:
        kind = PLAIN[type(module)]
    else:
        kind = type(plain := (nn.EmbeddingBag if "mode" in fields else nn.Embedding)(0, 0))
        fields.update(vars(plain) | fields)
        if (padding := module.padding_idx) is not None:
            if not (isinstance(padding, int) and 0 <= padding < len(weight)):
                raise ValueError(f"padding_idx={padding!r} is no row of a plain weight; use an id")
            weight.data[padding] = 0
    del fields["_remote"], fields["_reader"], module._modules["_remote"]
    module.__class__ = kind
    module._parameters = {"weight": weight} | module._parameters
    if kind is not nn.Linear:
        module.num_embeddings = len(weight)
