"""Turns TorchRec's collections into ours. Only a program that has TorchRec imports this module."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torchrec.modules import embedding_modules
from torchrec.modules.embedding_modules import EmbeddingBagCollection as _Bags
from torchrec.modules.embedding_modules import EmbeddingCollection as _Rows
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

import stepwire as sw
from stepwire.torch.converting._matching import cannot_match
from stepwire.torch.modules._collections import EmbeddingBagCollection, EmbeddingCollection, Use
from stepwire.torch.modules._embeddings import TableModule
from stepwire.torch.modules._tracing import uncompiled


class ConvertedBags(_Bags, EmbeddingBagCollection):  # type: ignore[misc]
    @uncompiled
    def forward(self, features: Any) -> KeyedTensor:
        if not _is_as_converted(self, features):
            return _Bags.forward(self, features)
        pooled = self._pool(features, self._is_weighted)
        return KeyedTensor(self._embedding_names, self._lengths_per_embedding, pooled)


class ConvertedRows(_Rows, EmbeddingCollection):  # type: ignore[misc]
    @uncompiled
    def forward(self, features: Any) -> dict[str, JaggedTensor]:
        if not _is_as_converted(self, features):
            return _Rows.forward(self, features)  # type: ignore[no-any-return]
        given, rows = self._gather(features)
        lengths = given.lengths if given.shapes else given.lengths.view(len(given.names), -1)
        results = {}
        for use, values in zip(self._uses, rows, strict=True):
            column = given.names.index(use.feature)
            ids = None
            if self._need_indices:
                ids = given.ids[given.starts[column] : given.starts[column + 1]]
            results[use.name] = JaggedTensor(values, ids, lengths[column])
        return results


def _is_as_converted(collection: Any, features: Any) -> bool:
    """TorchRec's own forward, table by table, serves whatever ours would do differently."""
    if isinstance(features, KeyedJaggedTensor):
        if features.variable_stride_per_key() or features.inverse_indices_or_none():
            return False
    elif not isinstance(features, dict):
        return False
    is_same: bool = _described(collection) == collection._as_converted
    return is_same


def _members(collection: Any) -> Any:
    modules = collection._modules
    return modules["embedding_bags" if "embedding_bags" in modules else "embeddings"]._modules


def _configs(collection: Any) -> Any:
    is_pooled = isinstance(collection, _Bags)
    return collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()


def _described(collection: Any) -> list[Any]:
    return [
        (
            each,
            vars(each).get("mode"),
            each.padding_idx,
            not (each._forward_hooks or each._forward_pre_hooks or each._backward_hooks),
        )
        for each in _members(collection).values()
    ]


def configs_by_module(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for collection in model.modules():
        if isinstance(collection, _Bags | _Rows):
            yield from ((_members(collection)[each.name], each) for each in _configs(collection))


def initializer_of(name: str, config: Any) -> sw.Uniform | sw.Normal:
    function = config.init_fn
    if isinstance(function, partial) and not function.args:
        options = function.keywords
        if function.func is nn.init.uniform_:
            return sw.Uniform(options.get("a", 0), options.get("b", 1))
        if function.func is nn.init.normal_ and not options.get("mean"):
            return sw.Normal(options.get("std", 1))
    what = "its init_fn, which cannot run on the meta device"
    raise cannot_match(name, what, "give it an initializer in table_options")


def convert_collections(model: nn.Module) -> None:
    """Converts collections whose tables have all moved. A subclass keeps its own forward."""
    collection: Any
    for collection in list(model.modules()):
        if type(collection) not in (_Bags, _Rows):
            continue
        members, configs = _members(collection), _configs(collection)
        if not members or not all(isinstance(each, TableModule) for each in members.values()):
            continue
        if len({each.table.client for each in members.values()}) > 1:
            continue
        names = embedding_modules.get_embedding_names_by_table(configs)
        # The object stays, so that its attributes, its hooks and any reference to it still hold.
        collection.__class__ = ConvertedBags if type(collection) is _Bags else ConvertedRows
        collection._set_up(
            [
                Use(feature, members[config.name], name)
                for config, own in zip(configs, names, strict=True)
                for feature, name in zip(config.feature_names, own, strict=True)
            ]
        )
        collection._remote.to(next(iter(members.values()))._remote.slot.device)
        collection._as_converted = [(m, mode, None, True) for m, mode, *_ in _described(collection)]
