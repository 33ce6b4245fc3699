"""The answers to requests that accounting turns away."""

import math

from serving.errors import ApiError
from serving.ledger.budgets import Denial, iso_time
from serving.ledger.records import Key


def refuse_budgeted(key: Key | None, reason: str) -> None:
    if key is not None and key.budgeted:
        raise ApiError(403, "not_priced", f"{reason}, so a key with an energy budget may not use it.")


def refuse_model(key: Key | None, name: object) -> None:
    if key is not None and key.models is not None and not (isinstance(name, str) and name in key.models):
        message = f"This key may not use that model. It may use: {', '.join(sorted(key.models))}."
        raise ApiError(403, "model_not_allowed", message, kind="permission_error", param="model")


def metrics_only() -> ApiError:
    return ApiError(403, "metrics_key", "This key may only read /metrics.", kind="permission_error")


def admin_only(action: str) -> ApiError:
    return ApiError(403, "admin_key_required", f"Only an admin key can {action}.", kind="permission_error")


def bad_key(given: bool) -> ApiError:
    problem = "The API key is unknown or revoked." if given else "This gateway needs an API key."
    fix = "Send the one that you were given, such as from `sweetspot keys add`, as `Authorization: Bearer KEY`."
    headers = {"www-authenticate": "Bearer"}
    return ApiError(401, "invalid_api_key", f"{problem} {fix}", kind="authentication_error", headers=headers)


def ledger_unavailable(consequence: str) -> ApiError:
    message = f"The energy ledger is unavailable, so {consequence}. Try again shortly."
    return ApiError(503, "ledger_unavailable", message, headers={"retry-after": "1"})


def over_budget(denial: Denial, now: float) -> ApiError:
    balance = denial.balance
    _, reset = balance.budget.window(now)
    whose = "This key's energy budget" if balance.team is None else f"The energy budget of the team {balance.team!r}"
    message = (
        f"{whose} is {balance.budget}, of which {balance.spent_joules:.1f} J is spent and "
        f"{balance.reserved_joules:.1f} J is reserved; this request may draw up to {denial.needed_joules:.1f} J. "
        + (f"The budget resets at {iso_time(reset)}." if reset else "The budget never resets.")
    )
    if denial.temporary:
        message += f" Try again when the {'team' if balance.team else 'key'}'s other requests have ended."
        headers = {"x-should-retry": "true", "retry-after": "1"}
        return ApiError(429, "energy_budget_reserved", message, kind="insufficient_quota", headers=headers)
    if denial.affordable_tokens:
        message += f" It would fit with max_tokens of at most {denial.affordable_tokens}."
    headers = {"x-should-retry": "false"}
    if reset:
        headers["retry-after"] = str(math.ceil(reset - now))
    return ApiError(429, "energy_budget_exceeded", message, kind="insufficient_quota", headers=headers)
