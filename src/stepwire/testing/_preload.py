"""A light run's fork server imports this, so that its children have nothing left to import."""

import importlib
import pkgutil

import stepwire.testing
from stepwire.testing._settings import urls_under_test
from stepwire.transports._registry import find_endpoint

for name in ("numpy.random", "numpy.testing", "encodings.idna", "multiprocessing.synchronize"):
    importlib.import_module(name)
for module in pkgutil.iter_modules(stepwire.testing.__path__):
    if module.name.startswith("test_"):
        importlib.import_module(f"stepwire.testing.{module.name}")
for url in urls_under_test():
    if not url.startswith("local://"):
        find_endpoint(url)
