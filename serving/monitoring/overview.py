"""What the dashboard shows of this moment."""

import asyncio
import time
from typing import Any

import orjson

from serving.accounting.service import Accounting
from serving.errors import ApiError
from serving.gateway import Gateway
from serving.ledger.records import Key

Json = dict[str, Any]

_LEDGER_PATIENCE_S = 2  # the page takes a gateway that is silent for 3 s to be hung
_INPUT_LENGTHS = [2**power for power in range(3, 18)]


async def overview(gateway: Gateway, key: Key | None, span_s: int) -> Json:
    """The dashboard's figures for a key. The gateway's health is shown even with the ledger down."""
    accounting, (_, health) = gateway.accounting, gateway.health()
    key_id, accounts = None if key is None or key.admin else key.id, accounting.metering.accounts
    recorded: Json = {"latest": None, "ledger": health["ledger"]}
    try:
        ledger = accounting.ledger
        from serving.ledger.dashboard_queries import lately

        async with asyncio.timeout(_LEDGER_PATIENCE_S):
            found = await ledger.read(lately, key_id, span_s, time.time(), everyone=key_id is None)
        recorded |= found | {"budgets": orjson.Fragment(found["budgets"])}
    except (ApiError, TimeoutError) as error:
        if health["ledger"] == "ok":
            recorded["ledger"] = "slow" if isinstance(error, TimeoutError) else "unavailable"
    upstreams = [
        {
            **state,
            "name": name,
            "in_flight": account.load.requests,
            "profile": ", ".join(dict.fromkeys(profile.name for profile in account.profiles.values())),
            "meter": health["meters"].get(name),
            "drift": account.correction.drift,
        }
        for name, state in health["upstreams"].items()
        if (account := accounts.get(name))
    ]
    profiles = {model: profile for account in accounts.values() for model, profile in account.profiles.items()}
    watts, replicas = recorded.pop("watts", None), recorded.pop("replicas", None)
    return {
        **recorded,
        "span_s": span_s,
        "viewer": key and {"name": key.name, "admin": key.admin},
        "status": health["status"],
        "held": health["held"] if key_id is None else None,
        "upstreams": upstreams if key_id is None else None,
        "power": None if watts is None else _power(accounting, watts, replicas),
        "models": [
            {"model": model, "sweet_spot": [(i, profile.energy.sweet_spot(i)) for i in _INPUT_LENGTHS]}  # inf is null
            for model, profile in profiles.items()
            if key is None or key.models is None or model in key.models
        ],
    }


def _power(accounting: Accounting, watts: dict[str, float | None], replicas: dict[str, set[str]]) -> Json:
    """The present power of all gateways on the ledger, with how many of their upstreams it covers."""
    for source in accounting.metering.sources:
        watts[source.label] = watts.get(source.label) if source.healthy else None
        replicas[source.label] = set(source.loads)
    counts = {name: len(replicas.get(name, [name])) for name in watts}
    metered = {name: each for name, each in watts.items() if each is not None}
    return {
        "watts": sum(metered.values()),
        "metered": sum(map(counts.__getitem__, metered)),
        "upstreams": sum(counts.values()),
    }
