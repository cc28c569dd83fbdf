"""The settings of the tables that `distribute` creates."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire.torch.converting._finding import Found
from stepwire.torch.converting._matching import ServerOptimizer

_OPTIONS = {"admission", "evict_after", "initializer"}


def bind_tables(
    client: sw.Client,
    prefix: str,
    found: list[Found],
    rules: list[ServerOptimizer | sw.StoreOptimizer],
    by_pattern: Mapping[str, Mapping[str, Any]],
) -> list[Binding[sw.Table]]:
    """A pattern is for a weight's, module's or TorchRec table's name. Later ones win."""
    for pattern, options in by_pattern.items():
        if not isinstance(options, Mapping) or not options.keys() <= _OPTIONS:
            raise ValueError(
                f"table_options[{pattern!r}] must be a dict with some of {sorted(_OPTIONS)}"
            )
    results, unused = [], set(by_pattern)
    for each, rule in zip(found, rules, strict=True):
        names = [each.name, *each.modules, *(config.name for config in each.configs)]
        given: dict[str, Any] = {"dim": each.weight.shape[1], "optimizer": rule}
        for pattern, options in by_pattern.items():
            if pattern in names or any(fnmatchcase(name, pattern) for name in names):
                given.update(options)
                unused.discard(pattern)
        initializer = None
        if each.configs and each.weight.is_meta and "initializer" not in given:
            from stepwire.torch.converting._torchrec import initializer_of

            initializer = initializer_of(each.name, each.configs[0])
        results.append(Binding.to_table(client, prefix + each.name, given, initializer))
    if unused:
        names = [each.name for each in found]
        raise ValueError(f"table_options has {min(unused)!r}, which matches none of {names}")
    return results
