"""The parameter server. Its public names are exported by `stepwire` itself."""

import logging

# Without a handler, Python would print the library's warnings in programs that never asked.
logging.getLogger("stepwire").addHandler(logging.NullHandler())
