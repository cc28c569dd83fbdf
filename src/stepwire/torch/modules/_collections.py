"""Modules that read any number of features and tables in one native call and one round trip."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import stepwire as sw
from stepwire.torch.modules import _fetching
from stepwire.torch.modules._embeddings import Embedding, EmbeddingBag, TableModule
from stepwire.torch.modules._features import Features, check_has, read_features
from stepwire.torch.modules._fetching import Ids, Prefetch
from stepwire.torch.modules._lookup import Layout
from stepwire.torch.modules._reading import Read, Reader
from stepwire.torch.modules._stand_ins import Switch
from stepwire.torch.modules._tracing import check_not_traced, refuse_quantizing, uncompiled
from stepwire.torch.modules._weight import Weight

Tables = Mapping[str, sw.Table | Sequence[sw.Table]]
# So many orders of a batch's columns are remembered.
_LAYOUTS_MAX = 64


class Use(NamedTuple):
    """A feature on one table, and the name of its result."""

    feature: str
    module: TableModule
    name: str


class _Wiring:
    """Which weight each use reads. The wiring is made again when modules are tied or copied."""

    def __init__(self, uses: list[Use]) -> None:
        by_name: dict[str, Weight] = {}
        for use in uses:
            use.module._remote = by_name.setdefault(use.module._remote.name, use.module._remote)
        self.weights, positions = list(by_name.values()), {n: at for at, n in enumerate(by_name)}
        self.tables = [positions[use.module._remote.name] for use in uses]
        self.columns = list(dict.fromkeys(use.feature for use in uses))
        self._uses, self._layouts = uses, dict[tuple[str, ...], Layout]()

    def layout(self, columns: tuple[str, ...]) -> Layout:
        if columns not in self._layouts:
            check_has(columns, self.columns)
            if len(self._layouts) == _LAYOUTS_MAX:
                self._layouts.clear()
            places = {name: place for place, name in enumerate(columns)}
            self._layouts[columns] = Layout(
                [(each.name, each.dim) for each in self.weights],
                [
                    (table, places[use.feature], vars(use.module).get("mode") == "mean")
                    for use, table in zip(self._uses, self.tables, strict=True)
                ],
            )
        return self._layouts[columns]

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


class Collection(nn.Module):
    """What the two collections have in common."""

    def _set_up(self, uses: list[Use]) -> None:
        if not uses:
            raise ValueError("a collection needs at least one feature")
        if len({use.module._remote.client for use in uses}) > 1:
            raise ValueError("the tables of a collection must come from one client")
        self._uses, self._reader, self._remote = uses, Reader(), Switch()
        self._wiring: _Wiring | None = None
        for weight in self._wired().weights:
            weight.use_switch_of(self._remote)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":
            refuse_quantizing(self._uses[0].module._remote.name)
        super().__setattr__(name, value)

    @property
    def names(self) -> list[str]:
        """The results' names, in order. A feature on several tables is `feature@table`."""
        return [use.name for use in self._uses]

    @property
    def dims(self) -> list[int]:
        """The dim of each result."""
        return [use.module.embedding_dim for use in self._uses]

    @uncompiled
    def prefetch(self, features: Any) -> None:
        """Fetches ahead for a forward of the same ids, in this step or the next."""
        _fetching.start([self._expect(features)], is_alone=True)

    def _wired(self) -> _Wiring:
        if self._wiring is None:
            self._wiring = _Wiring(self._uses)
        return self._wiring

    def _described(self, given: Any) -> tuple[Features, Ids]:
        wiring = self._wired()
        check_not_traced(wiring.weights[0].name)
        features = read_features(given, wiring.columns, self._remote)
        return features, Ids(wiring.layout(features.names), features.values, features.starts)

    def _expect(self, given: Any) -> Prefetch:
        features, ids = self._described(given)
        return self._reader.expect(self._wired().weights, ids, features.device.type == "cuda")

    def _read(self, features: Features, ids: Ids) -> Read:
        is_cuda = features.device.type == "cuda"
        return self._reader.read(self._wired().weights, self._remote, ids, is_cuda)

    def _on_device(self, read: Read, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        """Each use's places and rows, after one copy for all the tables."""
        rows = read.rows(device, self._remote.tensor.dtype)
        return list(zip(read.places(device), (rows[n] for n in self._wired().tables), strict=True))

    def _is_plain(self, features: Features) -> bool:
        """Whether our own kernels can do without torch's operations."""
        return features.ids.is_cpu and self._remote.tensor.dtype == torch.float32

    def _pool(self, given: Any, is_weighted: bool) -> Tensor:
        features, ids = self._described(given)
        weights, inverse = features.weights, features.inverse
        check_weights(weights, is_weighted)
        if is_weighted and any(use.module.mode == "mean" for use in self._uses):
            raise ValueError("weights can only be used with mode 'sum', as in torch's EmbeddingBag")
        is_plain = features.is_even and inverse is None and self._is_plain(features)
        if is_plain and (weights is None or not weights.requires_grad):
            floats = None if weights is None else weights.float().numpy().copy()
            return self._read(features, ids).pooled(features.offsets, floats)
        if inverse is not None and (lacking := set(self._wired().columns) - inverse.keys()):
            raise ValueError(
                f"the batch's inverse_indices lack {min(lacking)!r}; give them for all"
            )
        found, pooled = self._on_device(self._read(features, ids), features.device), []
        bounds = torch.from_numpy(features.offsets).to(features.device)
        for use, (places, rows) in zip(self._uses, found, strict=True):
            own, bags = features.spans(use.feature)
            result = functional.embedding_bag(
                places,
                rows,
                bounds[bags] - own.start,
                mode=str(use.module.mode),
                per_sample_weights=None if weights is None else weights[own].to(rows.dtype),
            )
            pooled.append(
                result if inverse is None else result[inverse[use.feature].to(result.device)]
            )
        if len(set(map(len, pooled))) > 1:
            raise ValueError(
                "every feature needs as many bags, one for each sample of the batch; give a batch "
                "of distinct bags its inverse_indices"
            )
        return torch.cat(pooled, 1)

    def _gather(self, given: Any) -> tuple[Features, Sequence[Tensor]]:
        """Each use's rows, one for each id."""
        features, ids = self._described(given)
        if features.inverse is not None:
            raise ValueError(
                "an EmbeddingCollection gives a row for each id, and cannot use inverse_indices; "
                "give it every sample's ids"
            )
        read = self._read(features, ids)
        if not self._is_plain(features):
            found = self._on_device(read, features.device)
            return features, [functional.embedding(*each) for each in found]
        return features, read.gathered(self.dims)


def check_weights(weights: Tensor | None, is_weighted: bool) -> None:
    """TorchRec applies weights without the flag when it is sharded, and otherwise drops them."""
    if is_weighted and weights is None:
        raise ValueError("the collection is_weighted, and the batch has no weights; give it some")
    if weights is not None and not is_weighted:
        raise ValueError(
            "the batch has weights, and the collection would not use them; give it "
            "is_weighted=True, or leave the weights out"
        )


def _uses(tables: Tables, modules: nn.ModuleList, make: Any) -> list[Use]:
    if not isinstance(tables, Mapping):
        raise TypeError(f"expected a dict from each feature's name to its table, not {tables!r}")
    uses, made = [], dict[sw.Table, TableModule]()
    for feature, given in tables.items():
        for table in (listed := given if isinstance(given, Sequence) else [given]):
            if table not in made:
                modules.append(made.setdefault(table, make(table)))
            name = f"{feature}@{table.name}" if len(listed) > 1 else feature
            uses.append(Use(feature, made[table], name))
    return uses


class EmbeddingBagCollection(Collection):
    """Pools a bag of ids for each sample and feature. `tables` gives each feature's tables.

    `mode` is "sum" or "mean", or a dict that has one for each table's name.
    """

    def __init__(
        self, tables: Tables, *, mode: str | Mapping[str, str] = "sum", is_weighted: bool = False
    ) -> None:
        def make(table: sw.Table) -> EmbeddingBag:
            bag = EmbeddingBag(table)
            bag.mode = mode if isinstance(mode, str) else mode.get(table.name, "")
            if bag.mode not in ("sum", "mean"):
                raise ValueError(f"table {table.name!r} needs mode 'sum' or 'mean'")
            return bag

        nn.Module.__init__(self)
        self._tables, self._is_weighted = nn.ModuleList(), is_weighted
        self._set_up(_uses(tables, self._tables, make))

    @uncompiled
    def forward(self, features: Any) -> Tensor:
        """Returns a row for each sample, with the results side by side, in the order of `names`."""
        return self._pool(features, self._is_weighted)


class EmbeddingCollection(Collection):
    """Gives a row for each id of each feature. `tables` gives each feature's table or tables."""

    def __init__(self, tables: Tables) -> None:
        nn.Module.__init__(self)
        self._tables = nn.ModuleList()
        self._set_up(_uses(tables, self._tables, Embedding))

    @uncompiled
    def forward(self, features: Any) -> dict[str, Tensor]:
        """Returns the rows by name, in the shape `ids.shape + (dim,)`. Jagged ids count as flat."""
        given, rows = self._gather(features)
        if given.shapes is not None:
            shapes = dict(zip(given.names, given.shapes, strict=True))
            rows = [
                each.view(*shapes[use.feature], each.shape[1])
                for use, each in zip(self._uses, rows, strict=True)
            ]
        return dict(zip(self.names, rows, strict=True))
