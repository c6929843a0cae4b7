import sys

from chirho_mediation.api.cli.main import program

sys.exit(program())
