"""The commands are views of one replay, so they answer one question alike."""

import re

import numpy as np
import pytest

from benchmarks.savings.engine import serve
from benchmarks.savings.ledgers import write
from benchmarks.savings.pairs import PROFILE, arrivals
from serving.config import TruncationConfig
from serving.limits import Gate, RequestLimits
from serving.pricing import Pricing
from serving.truncation.outline import Message
from serving.truncation.selection import select
from sweetspot.replay.log import RequestLog
from sweetspot.replay.truncation import with_input_limit
from tests.energy.helpers import H200, figures, run


def log_of(tmp_path, gap_s, count, input_tokens, cached_tokens=0):
    rows = "".join(f"{0.5 + gap_s * k},{input_tokens},200,{cached_tokens}\n" for k in range(count))
    (path := tmp_path / "log.csv").write_text("start_s,input_tokens,output_tokens,cached_tokens\n" + rows)
    return path


def test_cutting_an_agents_cached_prompts_saves(tmp_path):
    log = log_of(tmp_path, 2, 60, 100_000, 99_000)
    what_if = figures("estimate", log, "--profile", H200, "--what-if-max-input-tokens", 32_768)["what_if"]
    assert what_if["difference_total_joules"] < -0.25 * what_if["baseline_total_joules"]


@pytest.mark.slow
@pytest.mark.parametrize("step_tokens", [400, 1000, 2000])
def test_the_modelled_cut_is_the_gateways(step_tokens):
    limit, chat, sent = 32_768, [Message("system", 300), Message("user", 100)], []
    gate = Gate(RequestLimits(limit), Pricing(PROFILE.energy, 1))
    for step in range(6 * limit // step_tokens):
        chat += [Message("assistant", 50, (str(step),)), Message("tool", step_tokens - 50, answers=str(step))]
        if (whole := sum(message.tokens for message in chat)) > limit:
            selection = select(chat, 0, gate, keep=TruncationConfig().keep)
            size = sum(chat[index].tokens for index in selection.kept)
            sent.append((whole, size, size * (1 - selection.cached_share)))
    whole, size, fresh = np.array(sent).T
    modelled = with_input_limit(RequestLog(whole, np.ones(len(whole)), whole - step_tokens), limit)
    assert modelled.input_tokens.mean() == pytest.approx(size.mean(), rel=0.1)
    assert (modelled.input_tokens - modelled.cached_tokens).mean() == pytest.approx(fresh.mean(), rel=0.15)


@pytest.mark.parametrize(("gap_s", "input_tokens"), [(20, 60_000), (1, 60_000), (0.01, 1000)])
def test_compare_and_simulate_need_the_same_replicas(tmp_path, gap_s, input_tokens):
    log = log_of(tmp_path, gap_s, 150, input_tokens)
    [row], [hour] = (
        figures("compare", log, "--profile", H200)["rows"],
        figures("simulate", log, "--profile", H200)["hours"],
    )
    assert row["meets_target"] and hour["replicas"] == row["replicas"]
    assert gap_s < 20 or row["replicas"] == 1


def test_the_first_policy_is_stock_serving_even_with_low_idle(tmp_path):
    line = ("simulate", log_of(tmp_path, 3, 40, 500), "--profile", H200, "--pace-ms", 25)
    plain, low = figures(*line)["policies"], figures(*line, "--low-idle")["policies"]
    assert low[0] == plain[0]
    assert low[-1]["ratio"] == pytest.approx(low[-1]["total_joules"] / plain[0]["total_joules"])
    assert low[-1]["ratio"] < plain[-1]["ratio"] - 0.05


def test_energy_means_the_requests_own_in_every_command_and_a_table_has_one_unit(tmp_path):
    serve(calls := arrivals(0.05, 2000, 1))
    ledger = write(tmp_path / "ledger.db", calls, PROFILE, 2000, None, 1)
    report, savings = figures("report", "--ledger", ledger), figures("savings", "--ledger", ledger, "--search-s", 0)
    assert savings["energy_joules"] == pytest.approx(report["energy_joules"])
    assert savings["total_joules"] == pytest.approx(savings["energy_joules"] + savings["idle_joules"])
    assert report["total_joules"] is None
    for command in ("report", "savings"):
        assert len(set(re.findall(r"\d (J|kJ|kWh)\b", run(command, "--ledger", ledger).out))) == 1
