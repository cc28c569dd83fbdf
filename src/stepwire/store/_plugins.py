"""`Server(store=...)`: finds the adapter for the user's own storage."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepwire.store._c_store import CStore, check_capsule
from stepwire.store._python_store import PythonStore
from stepwire.store._settings import TableSettings
from stepwire.store._store import Store
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_METHODS = ("open", "pull", "apply", "close")


def get_include() -> str:
    """The directory to give a compiler, so that it finds `<stepwire/store.h>`."""
    return str(Path(__file__).parent.parent / "include")


def only_pulls_and_applies(tables: str) -> StepwireError:
    """The refusal of whatever needs the native table."""
    return error(
        Code.UNSUPPORTED,
        f"{tables} is in a plug-in store, which only pulls and applies; ask the store through one "
        "of the server's handlers",
    )


def plug_in(store: Any) -> Callable[[str, TableSettings], Store]:
    """The function that opens a table in `store`."""
    if check_capsule(store):
        return partial(CStore, store)
    if missing := [name for name in _METHODS if not callable(getattr(store, name, None))]:
        raise TypeError(
            f"store must be a capsule made for store.h, or an object with the methods "
            f"{', '.join(_METHODS)}; {store!r} has no {missing[0]}()"
        )
    return partial(PythonStore, store)
