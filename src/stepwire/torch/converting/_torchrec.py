"""Turns TorchRec's collections into ours. Only a program that has TorchRec imports this module."""

import dataclasses
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchrec.modules import embedding_modules
from torchrec.modules.embedding_modules import EmbeddingBagCollection as _Bags
from torchrec.modules.embedding_modules import EmbeddingCollection as _Rows
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

import stepwire as sw
from stepwire.torch.converting._matching import cannot_match
from stepwire.torch.modules._collections import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    Use,
    check_weights,
)
from stepwire.torch.modules._embeddings import TableModule
from stepwire.torch.modules._features import check_has, is_keyed, read_features
from stepwire.torch.modules._tracing import check_not_traced, uncompiled

# A config's other fields must be at their defaults. `need_pos` matters only to TorchRec's sharding.
HONOURED = {
    *("name", "num_embeddings", "embedding_dim", "feature_names", "pooling", "need_pos"),
    *("weight_init_min", "weight_init_max", "init_fn"),
}
_ADVICE = {
    "data_type": "leave it at FP32, which is how the servers store rows",
    "use_virtual_table": "leave it out, since every table takes any id",
    "virtual_table_eviction_policy": "give the table an evict_after in table_options",
}


class ConvertedBags(_Bags, EmbeddingBagCollection):  # type: ignore[misc]
    @uncompiled
    def forward(self, features: Any) -> KeyedTensor:
        if not _is_as_converted(self, features):
            _check_batch(self, (features,), {})
            return _Bags.forward(self, features)
        pooled = self._pool(features, self._is_weighted).float()
        return KeyedTensor(self._embedding_names, self._lengths_per_embedding, pooled)


class ConvertedRows(_Rows, EmbeddingCollection):  # type: ignore[misc]
    @uncompiled
    def forward(self, features: Any) -> dict[str, JaggedTensor]:
        if not _is_as_converted(self, features):
            _check_batch(self, (features,), {})
            return _Rows.forward(self, features)  # type: ignore[no-any-return]
        given, rows = self._gather(features)
        results = {}
        for use, values in zip(self._uses, rows, strict=True):
            own, bags = given.spans(use.feature)
            ids = given.ids[own] if self._need_indices else None
            results[use.name] = JaggedTensor(values.float(), ids, given.lengths[bags])
        return results


def _is_as_converted(collection: Any, features: Any) -> bool:
    """TorchRec's own forward, table by table, serves whatever ours would do differently."""
    if not isinstance(features, KeyedJaggedTensor | dict):
        return False
    is_same: bool = _described(collection) == collection._as_converted
    return is_same


@uncompiled
def _check_batch(collection: Any, args: Any, kwargs: Any) -> None:
    """TorchRec's own forward passes over some parts of a batch."""
    if is_keyed(given := args[0] if args else kwargs.get("features")):
        member = next(
            each for each in _members(collection).values() if isinstance(each, TableModule)
        )
        check_not_traced(member._remote.name)
        features = read_features(given, (), member._remote.switcher)
        check_has(features.names, ())
        if isinstance(collection, _Bags):
            check_weights(features.weights, collection._is_weighted)


def _members(collection: Any) -> Any:
    modules = collection._modules
    return modules["embedding_bags" if "embedding_bags" in modules else "embeddings"]._modules


def _configs(collection: Any) -> Any:
    is_pooled = isinstance(collection, _Bags)
    return collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()


def _described(collection: Any) -> list[Any]:
    """Each forward comes here, and a module's attributes are slower than its dict."""
    return [
        (
            each,
            (fields := each.__dict__).get("mode"),
            fields.get("padding_idx"),
            not (
                fields["_forward_hooks"]
                or fields["_forward_pre_hooks"]
                or fields["_backward_hooks"]
                or fields["_backward_pre_hooks"]
            ),
        )
        for each in _members(collection).values()
    ]


def checked_configs(model: nn.Module, moving: Collection[Tensor]) -> Iterator[tuple[Tensor, Any]]:
    """The configs of the weights that are to move."""
    for collection in model.modules():
        for config in _configs(collection) if isinstance(collection, _Bags | _Rows) else ():
            weight = _members(collection)[config.name]._parameters.get("weight")
            if weight not in moving:
                continue
            for field in dataclasses.fields(config):
                value = getattr(config, field.name)
                if field.name not in HONOURED and value != field.default:
                    advice = _ADVICE.get(field.name, "leave it at its default")
                    raise cannot_match(config.name, f"{field.name}={value}", advice)
            yield weight, config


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
        if not isinstance(collection, _Bags | _Rows) or "_as_converted" in vars(collection):
            continue
        members, configs = _members(collection), _configs(collection)
        moved = [each._remote for each in members.values() if isinstance(each, TableModule)]
        is_whole = len(moved) == len(members) and type(collection) in (_Bags, _Rows)
        _remove_check(collection)
        if not is_whole or len({(each.client, each.slot.dtype) for each in moved}) != 1:
            if moved and type(collection).forward in (_Bags.forward, _Rows.forward):
                collection.register_forward_pre_hook(_check_batch, with_kwargs=True)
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
        collection._remote.to(moved[0].slot.device, moved[0].slot.dtype)
        collection._as_converted = [(m, mode, None, True) for m, mode, *_ in _described(collection)]


def revert_collections(model: nn.Module) -> None:
    collection: Any
    for collection in list(model.modules()):
        _remove_check(collection)
        if isinstance(collection, ConvertedBags | ConvertedRows):
            for name in ("_uses", "_reader", "_remote", "_wiring", "_as_converted"):
                delattr(collection, name)
            collection.__class__ = _Bags if isinstance(collection, _Bags) else _Rows


def _remove_check(collection: nn.Module) -> None:
    for key in [key for key, hook in collection._forward_pre_hooks.items() if hook is _check_batch]:
        del collection._forward_pre_hooks[key], collection._forward_pre_hooks_with_kwargs[key]
