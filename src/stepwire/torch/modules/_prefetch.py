"""Fetching ahead for several modules at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from stepwire.torch.modules import _fetching
from stepwire.torch.modules._tracing import uncompiled

_Batch = TypeVar("_Batch")
Inputs = Mapping[nn.Module, Any] | Iterable[tuple[nn.Module, Any]]


@uncompiled
def prefetch(inputs: Inputs) -> None:
    """Fetches the rows for the next forward of each of these modules, in one round trip.

    `inputs` maps each module to the ids that it will be given. It may be a list of such pairs.
    """
    _fetching.start(_expected(inputs))


def lookahead(batches: Iterable[_Batch], inputs: Callable[[_Batch], Inputs]) -> Iterator[_Batch]:
    """Yields the batches, each with its rows on their way. `inputs(batch)` is as for `prefetch`.

    In `Sync`, a batch's rows travel while the batch before it is computed, and those that its step
    changes travel again behind that step. So a step takes one round trip.
    """
    held: list[_Batch] = []
    for batch in batches:
        _fetching.start(_expected(inputs(batch)), is_early=bool(held))
        held.append(batch)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


def _expected(inputs: Inputs) -> list[_fetching.Prefetch]:
    pairs: list[Any] = list(inputs.items() if isinstance(inputs, Mapping) else inputs)
    for module, _ in pairs:
        if not hasattr(module, "_expect"):
            raise TypeError(
                f"only stepwire's modules can prefetch, not {module!r}; get the module from the "
                "model after distribute()"
            )
    return [module._expect(given) for module, given in pairs]
