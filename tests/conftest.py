import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in ("HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"):
    os.environ.setdefault(name, "1")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """As in `sweetspot serve`. A collection that scans PyTorch and the rest stops every server here for a second."""
    gc.collect()
    gc.freeze()
