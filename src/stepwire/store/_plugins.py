"""`Server(store=...)`: finds the adapter for the user's own storage."""

from pathlib import Path
from typing import Any

from stepwire.store._c_store import CStorage, is_capsule
from stepwire.store._python_store import PythonStorage
from stepwire.store._store import PluginStorage
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_METHODS = ("open", "pull", "apply", "close")


def get_include() -> str:
    """The directory to give a compiler, so that it finds `<stepwire/store.h>`."""
    return str(Path(__file__).parent.parent / "include")


def needs_native_table(tables: str) -> StepwireError:
    return error(
        Code.UNSUPPORTED,
        f"{tables} is in a plug-in store, whose rows the server cannot list, save, load or drop; "
        "ask the store through one of the server's handlers",
    )


def plug_in(store: Any) -> PluginStorage:
    storage: PluginStorage
    if is_capsule(store):
        storage = CStorage(store)
    elif missing := [name for name in _METHODS if not callable(getattr(store, name, None))]:
        raise TypeError(
            f"store must be a capsule made for store.h, or an object with the methods "
            f"{', '.join(_METHODS)}; {store!r} has no {missing[0]}()"
        )
    else:
        storage = PythonStorage(store)
    if len(storage.offers & {"save_state", "list_tables"}) == 1:
        raise ValueError("a store must have both save_state and list_tables, or neither")
    return storage
