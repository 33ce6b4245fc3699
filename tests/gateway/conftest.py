from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from serving.counting.counter import Counter
from serving.counting.tokenizer import load_tokenizer
from serving.ledger.keys import add_key
from serving.ledger.opening import opened
from serving.ledger.schema import requests
from tests.gateway.harness import TOKENIZER, Site

_loaded_once = cache(load_tokenizer)  # loading takes longer than most tests


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr("serving.gateway.load_tokenizer", _loaded_once)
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


@pytest.fixture
def ledger(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture
def new_key(ledger):
    """Gives the headers of a new key. Make every key before its gateway starts."""

    def add(name, **options):
        with opened(ledger, create=True) as database:
            if budget := options.pop("budget", None):
                options |= {"budget_joules": budget.joules, "budget_period": budget.period}
            return {"authorization": f"Bearer {add_key(database, name, **options)}"}

    return add


@pytest.fixture
def keyed(site, engine, ledger, new_key, tokenizer_folder):
    """A gateway with a ledger, and the headers of a key made with these options."""

    def rows():
        with opened(ledger) as database, database.reading() as connection:
            return [row._asdict() for row in connection.execute(requests.select())]

    def start(model=None, settings=None, **key):
        headers, model = new_key("team", **key), {"tokenizer": tokenizer_folder, **(model or {})}
        gateway = site.gateway(engine, settings={"accounting": {"ledger": ledger}, **(settings or {})}, **model)
        gateway.rows = rows
        return gateway, headers

    return start
