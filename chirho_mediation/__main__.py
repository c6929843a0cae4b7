import sys

from chirho_mediation.cli.main import main

sys.exit(main())
