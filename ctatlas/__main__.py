"""`python -m ctatlas`."""

from ctatlas.cli.main import main

raise SystemExit(main())
