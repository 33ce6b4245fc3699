from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.accounting.refusals import over_budget
from serving.ledger import budgets
from serving.ledger.budgets import Balance, Budget, Claim, Denial, Grant, iso_time
from sweetspot import InputError
from sweetspot.quantities import parse_joules

amounts = st.floats(0, 1e5)


def claim(tokens, flexible=False):
    return Claim("id", 1, lambda n: 5 + 3 * n, tokens, flexible)


def admit(claim, *balance):
    return budgets.admit(claim, Balance(*balance))


@given(amounts, amounts, amounts, st.integers(1, 5000), st.booleans())
def test_a_grant_fits_and_a_cap_that_the_client_gave_is_never_lowered(budget, spent, reserved, tokens, flexible):
    decision = admit(claim(tokens, flexible), Budget(budget), spent, reserved, 0)
    if isinstance(decision, Grant):
        assert decision.joules == 5 + 3 * decision.output_tokens <= budget - spent - reserved
        assert 1 <= decision.output_tokens <= tokens and (flexible or decision.output_tokens == tokens)
    else:
        assert 5 + 3 * tokens > budget - spent - reserved
        assert decision.temporary == isinstance(admit(claim(tokens, flexible), Budget(budget), spent, 0, 0), Grant)


def test_a_request_with_no_cap_fits_a_small_budget_and_leaves_room_for_others():
    assert admit(claim(2048, True), Budget(100), 0, 0, 0).output_tokens == 31
    assert admit(claim(2048, True), Budget(3010), 0, 0, 0).output_tokens == 500
    assert isinstance(admit(claim(2048, True), Budget(3010), 0, 2950, 0), Denial)


@pytest.mark.parametrize(
    ("period", "now", "start", "reset"),
    [
        ("hour", "2028-02-29T23:59:59Z", "2028-02-29T23:00:00Z", "2028-03-01T00:00:00Z"),
        ("day", "2028-02-29T00:00:00Z", "2028-02-29T00:00:00Z", "2028-03-01T00:00:00Z"),
        ("month", "2027-12-31T12:00:00Z", "2027-12-01T00:00:00Z", "2028-01-01T00:00:00Z"),
        ("month", "2027-11-30T12:00:00Z", "2027-11-01T00:00:00Z", "2027-12-01T00:00:00Z"),
        ("total", "2027-11-30T12:00:00Z", "1970-01-01T00:00:00Z", None),
    ],
)
def test_windows_follow_the_calendar(period, now, start, reset):
    assert tuple(map(iso_time, Budget(1, period).window(datetime.fromisoformat(now).timestamp()))) == (start, reset)


def test_a_refusal_names_the_limit_the_reset_and_what_would_fit():
    refusal = over_budget(admit(claim(100), Budget(1000, "day"), 900, 0, 0), now=86000)
    assert (refusal.status, refusal.headers) == (429, {"x-should-retry": "false", "retry-after": "400"})
    assert all(part in refusal.message for part in ("1000 J per day", "1970-01-02T00:00:00Z", "at most 31"))
    assert over_budget(admit(claim(100), Budget(1000), 0, 900, 0), now=0).headers["x-should-retry"] == "true"


@pytest.mark.parametrize(("amount", "joules"), [("5J", 5), ("2 Wh", 7200), ("1.5kwh", 5.4e6), ("1e3kJ", 1e6)])
def test_amounts(amount, joules):
    assert parse_joules(amount) == joules


@pytest.mark.parametrize("amount", ["5", "-5J", "5mWh", "5 W", "1,5kWh", "nanJ", ""])
def test_doubtful_amounts_are_refused(amount):
    with pytest.raises(InputError, match=r"1\.5kWh"):
        parse_joules(amount)
