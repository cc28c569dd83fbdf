"""The settings of the tables that `distribute` creates."""

import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

import stepwire as sw
from stepwire.torch.converting._finding import Found
from stepwire.torch.converting._matching import ServerOptimizer

_OPTIONS = {"admission", "evict_after", "initializer"}


class TableOptions(NamedTuple):
    given: dict[str, Any]
    initializer: sw.Uniform | sw.Normal | None  # TorchRec's serves a weight with no values.


def options_by_table(
    model: nn.Module, found: list[Found], by_pattern: Mapping[str, Mapping[str, Any]]
) -> list[TableOptions]:
    """A pattern is for a weight's, module's or TorchRec table's name. Later ones win."""
    configs: dict[nn.Module, Any] = {}
    if "torchrec" in sys.modules:
        from stepwire.torch.converting import _torchrec

        configs = dict(_torchrec.configs_by_module(model))
    for pattern, options in by_pattern.items():
        if not isinstance(options, Mapping) or not options.keys() <= _OPTIONS:
            raise ValueError(
                f"table_options[{pattern!r}] must be a dict with some of {sorted(_OPTIONS)}"
            )
    results, unused = [], set(by_pattern)
    for each in found:
        own = [configs[module] for module in each.modules.values() if module in configs]
        names = [each.name, *each.modules, *(config.name for config in own)]
        given: dict[str, Any] = {}
        for pattern, options in by_pattern.items():
            if pattern in names or any(fnmatchcase(name, pattern) for name in names):
                given.update(options)
                unused.discard(pattern)
        needs_one = own and each.weight.is_meta and "initializer" not in given
        results.append(
            TableOptions(given, _torchrec.initializer_of(each.name, own[0]) if needs_one else None)
        )
    if unused:
        names = [each.name for each in found]
        raise ValueError(f"table_options has {min(unused)!r}, which matches none of {names}")
    return results


def create_table(
    client: sw.Client,
    name: str,
    weight: Tensor,
    rule: ServerOptimizer | sw.StoreOptimizer,
    options: TableOptions,
) -> sw.Table:
    settings: dict[str, Any] = {"dim": weight.shape[1], "optimizer": rule, **options.given}
    try:
        return _open(client, name, settings, options.initializer)
    except sw.StepwireError as refusal:
        if refusal.code == "config_mismatch":
            raise sw.StepwireError(
                refusal.code,
                f"{refusal.message.partition('. Give')[0]}. Give distribute() the optimizer and "
                "table_options that the table has, or another prefix. To change the table, call "
                "table.alter(), after any restore()",
            ) from None
        raise


def _open(
    client: sw.Client, name: str, settings: dict[str, Any], default: sw.Uniform | sw.Normal | None
) -> sw.Table:
    """Unless `settings` ask for an initializer, a table that exists keeps its own."""
    try:
        return client.table(name, **{"initializer": default, **settings})
    except sw.StepwireError as refusal:
        if refusal.code != "config_mismatch" or "initializer" in settings:
            raise
    return client.table(name, initializer=client.table(name).initializer, **settings)
