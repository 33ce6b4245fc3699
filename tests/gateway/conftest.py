from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from serving.preparing.counting.counter import Counter
from serving.preparing.counting.tokenizer import load_tokenizer
from tests.gateway.harness import TOKENIZER, Site


@pytest.fixture
def site():
    site = Site()
    yield site
    site.close()


@pytest.fixture
def engine(site):
    return site.engine()


@pytest.fixture
def gateway(site, engine):
    return site.gateway(engine)


@pytest.fixture(scope="session")
def tokenizer_folder():
    hf_hub_download(TOKENIZER, "tokenizer_config.json")
    return str(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).parent)


@pytest.fixture(scope="session")
def counter(tokenizer_folder):
    return Counter(load_tokenizer(tokenizer_folder), media_tokens=1024)
