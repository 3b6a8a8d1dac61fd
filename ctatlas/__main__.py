"""`python -m ctatlas`."""

from ctatlas.cli.main import run

run()
