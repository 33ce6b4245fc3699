import importlib.util

import pytest

from tests.gateway.harness import Site

# `make test-vllm` runs these, in an environment of its own.
collect_ignore = [] if importlib.util.find_spec("vllm") else ["real_vllm"]


@pytest.fixture
def site():
    site = Site()
    yield site
    site.close()
