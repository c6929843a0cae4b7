import gc
import os

import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # by default, a twentieth of the run goes to scanning imported modules

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
