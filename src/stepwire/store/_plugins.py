"""`Server(store=...)`: finds the adapter for the user's own storage."""

from pathlib import Path
from typing import Any

from stepwire.store._c_store import CStorage, is_capsule
from stepwire.store._python_store import PythonStorage
from stepwire.store._store import Storage

_METHODS = ("open", "pull", "apply", "close")


def get_include() -> str:
    """The directory to give a compiler, so that it finds `<stepwire/store.h>`."""
    return str(Path(__file__).parent.parent / "include")


def plug_in(store: Any) -> Storage:
    if is_capsule(store):
        return CStorage(store)
    if missing := [name for name in _METHODS if not callable(getattr(store, name, None))]:
        raise TypeError(
            f"store must be a capsule made for store.h, or an object with the methods "
            f"{', '.join(_METHODS)}; {store!r} has no {missing[0]}()"
        )
    return PythonStorage(store)
