"""`sweetspot savings`, against an engine that shares no code with the simulator."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.savings import pairs
from benchmarks.savings.engine import IDLE_WATTS, Call, serve
from benchmarks.savings.ledgers import START, row_of, saved, write
from benchmarks.savings.pairs import PROFILE, arrivals
from serving.ledger.deployments import RecordedDeployment
from serving.ledger.opening import opened
from serving.ledger.records import Amendment, request_id
from serving.savings import traffic
from tests.accounting.books import commit
from tests.energy.helpers import figures, refusal, run


@pytest.fixture
def ledger_of(tmp_path):
    def make(calls, name="ledger", profile=PROFILE, replicas=1, metered=False, **scheduling):
        busy_s = sum(serve([call for call in calls if call.replica == index])[0] for index in range(replicas))
        span_s = max(call.ended_s for call in calls)
        idle_joules = IDLE_WATTS * (replicas * span_s - busy_s) if metered else None
        return write(tmp_path / f"{name}.db", calls, profile, span_s, idle_joules, replicas, **scheduling)

    return make


@pytest.mark.parametrize("feature", pairs.SIMULATED)
def test_the_saving_is_the_difference_between_two_runs(feature, tmp_path):
    true_joules, result = pairs.simulated(feature, tmp_path, taught=True, span_s=60)
    assert result["saved_joules"] == pytest.approx(true_joules, rel=0.1)
    assert result["saved_low_joules"] <= true_joules <= result["saved_high_joules"]
    assert result["baseline_joules"] - result["total_joules"] == pytest.approx(result["saved_joules"])
    credited = [name for name, joules in result["saved_joules_by"].items() if joules]
    assert credited == [name for name in credited if feature.startswith(name)] and len(credited) == bool(true_joules)
    assert result["energy_source"] == "measured"


@pytest.mark.parametrize("feature", ["nothing", "holding for 20 s", "packing 4 replicas"])
def test_the_meter_corrects_the_profile_of_another_engine(feature, tmp_path):
    true_joules, result = pairs.simulated(feature, tmp_path, taught=False, span_s=60)
    assert result["saved_joules"] == pytest.approx(true_joules, rel=0.15)


def test_features_together_share_one_saving(ledger_of):
    calls = [replace(call, pace_ms=25, held_s=-call.arrived_s % 5) for call in arrivals(0.5, 100, 1)]
    both = saved(ledger_of(calls, profile=replace(PROFILE, low_idle=True)))
    parts = both["saved_joules_by"]
    assert min(parts["pacing"], parts["low_idle"], parts["holding"]) > 0 == parts["packing"] == parts["video"]
    assert sum(parts.values()) == pytest.approx(both["saved_joules"])
    assert both["energy_source"] == "derived" and both["idle_joules"] > 0


def test_a_summary_is_a_cost_of_truncation_and_pruning_saves_the_tower_too(ledger_of):
    ledger = ledger_of(calls := arrivals(0.2, 100, 2))
    summary = row_of(calls[0])._replace(is_summary=True, input_tokens=20_000)
    video = row_of(calls[1])._replace(pruned_tokens=4000, tower_joules=30.0, pruned_tower_joules=90.0)
    with opened(ledger) as database:
        commit(database, rows=[summary, video])
    result = saved(ledger)
    assert result["saved_joules_by"]["truncation"] < -100 and "truncation_cost_more" in result["warnings"]
    assert result["saved_joules_by"]["video"] > 90 + 0.5 * PROFILE.energy.prefill(4000) / 2


def test_only_the_time_after_a_change_of_setup_gets_its_saving(ledger_of):
    ledger = ledger_of(arrivals(0.05, 2000, 3))
    before = saved(ledger)
    with opened(ledger) as database:
        for since, low_idle in ((500, False), (1000, True), (1500, True)):  # two are restarts that change nothing
            setup = RecordedDeployment("m", ("u0",), replace(PROFILE, low_idle=low_idle), {})
            commit(database, setups={("m", START + since): setup.fields()})
    drop_watts = PROFILE.idle_watts - PROFILE.low_idle_watts
    assert before["saved_joules"] == 0
    assert 0.7 * 1000 * drop_watts < saved(ledger)["saved_joules_by"]["low_idle"] < 1000 * drop_watts


def test_a_sample_gives_the_figure_of_the_whole(ledger_of, monkeypatch):
    ledger = ledger_of([replace(call, pace_ms=25, output_tokens=40) for call in arrivals(3, 1000, 4)])
    whole = saved(ledger)
    monkeypatch.setattr(traffic, "SAMPLED_REQUESTS", 600)
    monkeypatch.setattr(traffic, "BLOCK", 100)
    sampled = saved(ledger)
    assert (whole["replayed_requests"], sampled["replayed_requests"]) == (3000, 600)
    for name in ("saved_joules", "total_joules"):
        assert sampled[name] == pytest.approx(whole[name], rel=0.05)


def test_a_suggested_pace_saves_what_was_promised_within_the_bound(ledger_of):
    stock, taught = arrivals(1, 120, 5), pairs._taught()
    before = saved(ledger_of(stock, profile=taught, metered=True), search_s=60, max_added_s=10)
    assert all(each["added_latency_p95_s"] <= 10 for each in before["suggestions"])
    assert before["suggestions"] == sorted(before["suggestions"], key=lambda each: -each["saved_joules"])
    pace = next(each for each in before["suggestions"] if each["setting"].startswith("pace_ms"))
    paced = [replace(call, pace_ms=float(pace["setting"].split()[1])) for call in arrivals(1, 120, 5)]
    after = saved(ledger_of(paced, "after", taught, metered=True), search_s=60, max_added_s=0.1)
    assert after["saved_joules"] == pytest.approx(pace["saved_joules"], rel=0.1)
    assert not any(each["setting"].startswith(("pace_ms", "--deadline")) for each in after["suggestions"])


def test_answers_that_are_not_streamed_get_an_unread_pace_suggested_with_its_wait(ledger_of):
    def calls(**paces):
        return [replace(call, unread_tokens=call.output_tokens, **paces) for call in arrivals(1, 120, 5)]

    taught = pairs._taught()
    before = saved(ledger_of(calls(pace_ms=25), profile=taught, metered=True), search_s=60, max_added_s=5)
    [pace] = [each for each in before["suggestions"] if "pace_ms" in each["setting"]]
    name, pace_ms = pace["setting"].split()
    assert (name, before["saved_joules"]) == ("unread_pace_ms:", 0)
    assert 0 < pace["added_latency_p50_s"] < pace["added_latency_p95_s"] <= 5
    assert pace["added_first_word_p95_s"] == pytest.approx(pace["added_latency_p95_s"])
    after = saved(ledger_of(calls(unread_pace_ms=float(pace_ms)), "after", taught, metered=True))
    assert after["saved_joules_by"]["pacing"] == pytest.approx(pace["saved_joules"], rel=0.1)


def test_speculation_saves_as_much_as_an_engine_that_takes_the_same_steps(ledger_of):
    def saved_joules(name, **fields):
        return saved(ledger_of([replace(call, **fields) for call in arrivals(0.5, 200, 8)], name))["saved_joules"]

    plain_joules = saved_joules("plain", pace_ms=50, output_tokens=100)
    assert saved_joules("drafts", pace_ms=20, output_tokens=250, tokens_per_step=2.5) == pytest.approx(
        plain_joules, rel=0.05
    )


def test_idle_replicas_and_long_prompts_get_their_suggestions(ledger_of):
    calls = [replace(pairs._long(call), replica=n % 4) for n, call in enumerate(arrivals(1, 60, 6))]
    settings = [each["setting"].partition(":")[0] for each in saved(ledger_of(calls, replicas=4), 60)["suggestions"]]
    assert settings[0] == "replicas"
    busy = [replace(call, input_tokens=60_000, cached_tokens=59_000) for call in arrivals(2, 60, 6)]
    assert "max_input_tokens: 16384" in [each["setting"] for each in saved(ledger_of(busy, "busy"), 60)["suggestions"]]


def test_the_command_gives_cost_and_carbon_from_a_config(ledger_of, tmp_path):
    ledger = ledger_of([replace(call, pace_ms=25) for call in arrivals(1, 30, 7)])
    config = tmp_path / "gateway.yaml"
    config.write_text(
        f"accounting: {{ledger: {ledger}, pue: 1.5, price_per_kwh: 0.2}}\nmodels: [upstreams: [http://e]]"
    )
    result = figures("savings", "--config", config, "--grid-gco2e-per-kwh", 300, "--search-s", 0)
    kwh = result["saved_joules"] / 3.6e6
    assert (result["saved"]["cost"], result["saved"]["co2e_grams"]) == pytest.approx((kwh * 0.3, kwh * 450))
    said = run("savings", "--ledger", ledger).out
    assert "by pacing" in said and "(simulated" in said and "unknown (give --price-per-kwh)" in said
    assert "no served requests" in run("savings", "--ledger", ledger, "--until", "2020-01-01").out
    assert "--ledger" in refusal("savings")


def test_rows_of_the_first_release_count_as_far_as_they_can(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((Path(__file__).parents[1] / "accounting/ledger_0002.sql").read_text())
    result, report = (figures(command, "--ledger", tmp_path / "old.db") for command in ("savings", "report"))
    assert result["first_release_requests"] == result["requests"] == report["requests"] > 0
    assert result["energy_joules"] == pytest.approx(report["energy_joules"])
    assert result["saved_joules"] == pytest.approx(report["saved_joules"])
    assert "first_release_rows" in result["warnings"]


def test_only_unpaced_answers_show_the_speed_and_without_them_the_range_is_wide(ledger_of):
    chats = [replace(call, pace_ms=25) for call in arrivals(1, 60, 8)]
    vouched, unsure = saved(ledger := ledger_of(chats)), saved(ledger_of(chats, "unsure", vouched=False))
    assert "speed_assumed" in set(unsure["warnings"]) - set(vouched["warnings"])
    assert unsure["saved_low_joules"] < 0.5 * unsure["saved_joules"]
    slow = [row_of(call)._replace(output_tokens=0, input_tokens=9, pace_ms=0, duration_s=1) for call in chats]
    with opened(ledger) as database:
        commit(database, rows=slow)
    assert saved(ledger)["saved_joules"] == pytest.approx(vouched["saved_joules"], rel=0.1)


def test_the_energy_is_that_of_the_report_with_an_unused_model_and_a_pause(ledger_of):
    calls = arrivals(1, 30, 9)
    ledger = ledger_of(calls, metered=True)
    later, hour = row_of(calls[0])._replace(id=request_id(START + 3000), started_at=START + 3000), START // 3600
    with opened(ledger) as database:
        unused = {("spare", START): RecordedDeployment("spare", ("s",), PROFILE, {}).fields()}
        meters = {(hour, "s"): (30, 0, 4000, 4000, 0, 0)}
        commit(database, rows=[later], amendments=[Amendment(later, 50)], setups=unused, meters=meters)
    result = saved(ledger)
    assert result["total_joules"] == pytest.approx(figures("report", "--ledger", ledger)["total_joules"])
    assert (result["energy_source"], result["warnings"]) == ("measured", [])


def test_no_pace_is_suggested_for_callers_who_override_the_models(ledger_of):
    ledger = ledger_of(arrivals(1, 60, 10))
    with opened(ledger) as database:
        commit(database, setups={("m", START - 0.5): RecordedDeployment("m", ("u0",), PROFILE, {}, 50, True).fields()})
    assert not any(each["setting"].startswith("pace_ms") for each in saved(ledger, 60)["suggestions"])


def test_sidecars_of_one_model_are_replayed_apart_and_get_one_suggestion(ledger_of):
    calls = [replace(call, pace_ms=25) for call in arrivals(1, 60, 11)]
    one = saved(ledger := ledger_of(calls), search_s=60)
    with opened(ledger) as database:
        setups = {("m", START - 0.9): RecordedDeployment("m", ("other",), PROFILE, {}, vouched=True).fields()}
        commit(database, setups=setups, rows=[row_of(call)._replace(upstream="other") for call in calls])
    two = saved(ledger, search_s=60)
    assert two["saved_joules_by"] == pytest.approx({name: 2 * each for name, each in one["saved_joules_by"].items()})
    alone, together = (
        {each["setting"]: each["saved_joules"] for each in result["suggestions"]} for result in (one, two)
    )
    assert together.keys() == {*alone, "replicas: 1"} != {"replicas: 1"}
    merged = saved(ledger_of([replace(call, pace_ms=25) for call in arrivals(2, 60, 11)], "merged"))
    assert together["replicas: 1"] == pytest.approx(two["total_joules"] - merged["total_joules"], rel=0.25)


def fleet_ledger(path, shifts, *, sidecars):
    """Each shift is its hours and the replicas that took a request every 10 s, in turn."""
    setups, rows = {}, []
    for (first, last), names in shifts:
        for place, upstreams in enumerate([(name,) for name in names] if sidecars else [tuple(names)]):
            setups["m", START + 3600 * first - 1 + place / 100] = RecordedDeployment(
                "m", upstreams, PROFILE, {}
            ).fields()
        for number, at_s in enumerate(range(int(3600 * first), int(3600 * last), 10)):
            call = Call(at_s, 500, 100, ended_s=at_s + 0.52, joules=280.0)
            rows.append(row_of(call)._replace(upstream=names[number % len(names)]))
    with opened(str(path), create=True) as database:
        commit(database, setups=setups, rows=rows)
    return saved(str(path))


@pytest.mark.parametrize("sidecars", [False, True])
def test_the_replicas_that_scaling_removed_count_as_saved(tmp_path, sidecars):
    def result(name, *shifts):
        return fleet_ledger(tmp_path / name, shifts, sidecars=sidecars)

    fixed, scaled = result("fixed", ((0, 4), "abcd")), result("scaled", ((0, 1), "abcd"), ((1, 4), "a"))
    assert scaled["saved_joules_by"]["scaling"] == pytest.approx(
        fixed["total_joules"] - scaled["total_joules"], rel=0.1
    )
    grown, renamed = (
        result("grown", ((0, 1), "a"), ((1, 2), "abcd")),
        result("new", ((0, 0.5), "ab"), ((0.45, 3), "cd")),
    )
    assert fixed["saved_joules"] == grown["saved_joules"] == renamed["saved_joules"] == 0


def test_the_range_holds_the_saving_on_another_card_than_the_profiles(tmp_path):
    path = Path(__file__).parents[2] / "measurements/pacing/llama-3.1-8b@h200-vllm.json"
    runs = list(pairs.measured(path, tmp_path))
    assert len(runs) == 10
    for name, true_joules, said in runs:
        assert said["saved_low_joules"] <= true_joules <= said["saved_high_joules"], name


def test_what_low_clocks_save_beyond_the_profile_is_not_taken_off_the_saving(tmp_path):
    runs = pairs.measured(Path(__file__).parents[2] / "measurements/pacing/llama-3.1-8b@h100-vllm.json", tmp_path)
    errors = {name: said["saved_joules"] / true_joules - 1 for name, true_joules, said in runs}
    assert abs(errors["25 ms 0.2/s"]) < 0.1 and abs(errors["25 ms 1/s"]) < 0.1
    assert max(map(abs, errors.values())) < 0.25
