import sys

from chirho_mediation.cli.main import program

sys.exit(program())
