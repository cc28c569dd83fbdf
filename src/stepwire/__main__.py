"""`python -m stepwire`."""

from stepwire.cli import main

raise SystemExit(main())
