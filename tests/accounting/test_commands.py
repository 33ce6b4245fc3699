import csv
import io
import json
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest

from serving.ledger.opening import opened
from serving.ledger.records import Amendment
from serving.ledger.totals import SUMS
from tests.accounting.books import add_key, balance, commit, row

DAY = 20_000 * 86400  # 2024-10-04


@pytest.fixture
def filled(ledger, database):
    add_key(ledger, "alice", team="search")
    add_key(ledger, "bob", team="search")
    cut = {"tokens_before": 900, "tokens_after": 100}
    settled = [
        row(1e6, DAY + 86399, key_id=1, model="big", saved_joules=70.0, **cut),
        row(6e5, DAY + 86400, key_id=2, model="big", saved_joules=5.0, shadow=True, **cut),
        row(1e6, DAY + 86401, model="small"),
        row(0, DAY + 86402, model="big", outcome="error", concurrency=None),
    ]
    meters = {(DAY // 3600 + 23, "u"): (60, 0, 2.5e6, 5e5, 0, 0)}
    commit(database, rows=settled, amendments=[Amendment(settled[0], 2e6)], meters=meters)
    return ledger


def test_the_life_of_a_key(run, ledger):
    at = ("--ledger", ledger)
    secret = run("keys", "add", "alice", "--team", "search", "--budget", "2kWh", "--per", "day", *at, "--json")["key"]
    (listed,) = run("keys", "list", *at, "--json")["keys"]
    assert (listed["team"], listed["budget_joules"], listed["budget_period"]) == ("search", 7.2e6, "day")
    assert secret not in run("keys", "list", *at) and "7200000 J per day" in run("keys", "list", *at)
    assert "already has a key" in run("keys", "add", "alice", *at, status=2)
    run("keys", "update", "alice", "--budget-joules", "5", "--deadline-s", "20", *at)
    assert (balance(ledger)["budget_joules"], balance(ledger)["deadline_s"]) == (5, 20)
    run("keys", "update", "alice", "--no-budget", *at)
    run("keys", "revoke", "alice", *at)
    assert balance(ledger)["revoked_at"] and balance(ledger)["budget_joules"] is None
    assert run("keys", "rotate", "alice", *at).strip() not in ("", secret)
    assert not balance(ledger)["revoked_at"]
    assert "no key named 'bob'" in run("keys", "revoke", "bob", *at, status=2)


@pytest.mark.slow
def test_a_change_keeps_what_it_does_not_name(run, ledger):
    at, wanted = ("--ledger", ledger), ("budget_joules", "budget_period", "budget_unit", "max_in_flight")
    run("keys", "add", "alice", "--team", "search", "--model", "m", *at)
    commit_rows(ledger, row(40, key_id=1))
    for group, change, name in (("keys", "update", "alice"), ("teams", "set", "search")):
        assert "no budget" in run(group, change, name, "--per", "day", *at, status=2)
        for options, expected in (
            ("--budget 2kwh --per month --max-in-flight 4", [7.2e6, "month", "kWh", 4]),
            ("--budget 3kWh", [10.8e6, "month", "kWh", 4]),
            ("--per day --no-max-in-flight", [10.8e6, "day", "kWh", None]),
            ("--no-budget", [None] * 4),
        ):
            run(group, change, name, *options.split(), *at)
            (listed,) = run(group, "list", *at, "--json")[group]
            assert [listed[field] for field in wanted] == expected and listed["spent_joules"] == 40
            assert ("kWh" in run(group, "list", *at)) == (expected[2] == "kWh")
    assert balance(ledger)["models"] == ["m"]


def commit_rows(ledger, *rows):
    with opened(ledger) as database:
        commit(database, rows=list(rows))


@pytest.mark.slow
def test_several_commands_can_make_the_same_ledger_at_once(run, ledger):
    command = [sys.executable, "-m", "sweetspot", "keys", "add", "--ledger", ledger]
    processes = [subprocess.Popen([*command, name], stdout=subprocess.DEVNULL) for name in "abc"]
    assert [process.wait() for process in processes] == [0] * 3
    assert len(run("keys", "list", "--ledger", ledger, "--json")["keys"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["keys", "add", "a", "--budget-joules", "-1"], "-1 J"),
        (["keys", "add", "a", "--budget-joules", "nan"], "nan J"),
        (["keys", "add", "a", "--budget", "1e999J"], "inf J"),
        (["keys", "add", "a", "--budget", "1J", "--budget-joules", "1"], "give one"),
        (["keys", "add", "a", "--per", "day"], "no budget"),
        (["keys", "add", "a", "--deadline-s", "inf"], "--deadline-s"),
        (["keys", "add", " "], "blank"),
        (["keys", "add", "a\nb"], "control character"),
        (["keys", "add", "a", "--team", "\udcff"], "invalid text"),
        *((["keys", "add", name], "invisible") for name in ("ops\u200b", "\u202eops", "o\u00a0ps", "ops ", "\u3164")),
        (["keys", "add", "a", "--team", "t\ufeff"], "invisible"),
        (["keys", "add", "a", "--admin", "--metrics-only"], "give one"),
        (["teams", "set", "a", "--budget", "1J", "--no-budget"], "both set and removed"),
        (["keys", "update", "a"], "nothing to change"),
        (["keys", "list"], "no ledger at"),
        (["report"], "no ledger at"),
        (["report", "--pue", "0.5"], "--pue is 0.5"),
        (["report", "--price-per-kwh", "nan"], "--price-per-kwh"),
        (["report", "--by", "user"], "'user'"),
        (["report", "--csv", "--json"], "give one"),
    ],
)
def test_bad_input_gets_one_message_and_makes_no_file(run, sqlite_ledger, arguments, message):
    error = run(*arguments, "--ledger", sqlite_ledger, status=2)
    assert message in error and error.count("\n") == 1
    assert not Path(sqlite_ledger).exists()


@pytest.mark.parametrize(
    "place", ["", ":memory:", "mysql://127.0.0.1/db", "postgresql://a:b@:port/db", ".", "no/such.db"]
)
def test_a_bad_ledger_gets_one_message(run, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    assert "ledger" in run("keys", "add", "a", "--ledger", place, status=2)


def test_report(run, filled):
    factors = ("--pue", "1.5", "--price-per-kwh", "0.2", "--grid-gco2e-per-kwh", "400")
    report = run("report", "--ledger", filled, *factors, "--json")
    expected = {"requests": 3, "unserved_requests": 1, "energy_joules": 3.6e6, "energy_kwh": 1, "idle_joules": 5e5}
    expected |= {"metered_joules": 2e6, "estimated_joules": 1.6e6, "cost": 0.3, "co2e_grams": 600, "pue": 1.5}
    expected |= {"saved_joules": 70, "shadow_saved_joules": 5, "truncated_requests": 1, "shadow_requests": 1}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert {by: {g[by]: g["energy_joules"] for g in report[f"by_{by}"]} for by in ("key", "team", "model", "day")} == {
        "key": {"alice": 2e6, None: 1e6, "bob": 6e5},
        "team": {"search": 2.6e6, None: 1e6},
        "model": {"big": 2.6e6, "small": 1e6},
        "day": {"2024-10-04": 2e6, "2024-10-05": 1.6e6},
    }
    table = run("report", "--ledger", filled, *factors)
    assert all(part in table for part in ("GPU only", "PUE", "grid factor of 400", "0.722", "+100.0%"))


def test_report_filters(run, filled):
    def joules(*options):
        report = run("report", "--ledger", filled, *options, "--json")
        listed = run("report", "--ledger", filled, *options, "--requests", "--json")["rows"]
        assert sum(request["energy_joules"] for request in listed) == report["energy_joules"]
        return report["energy_joules"], report["idle_joules"]

    assert joules("--until", "2024-10-04") == (2e6, 5e5)
    assert joules("--since", "2024-10-05") == (1.6e6, None)
    assert joules("--key", "bob", "--since", "0001-01-01", "--until", "9999-12-31") == (6e5, None)
    assert joules("--since", "2030-01-01") == (0, None)
    assert "YYYY-MM-DD" in run("report", "--ledger", filled, "--since", "yesterday", status=2)


def test_what_is_unknown_is_not_zero(run, ledger, database):
    report = run("report", "--ledger", ledger, "--json")
    assert [report[name] for name in ("requests", "idle_joules", "cost", "co2e_grams")] == [0, None, None, None]
    assert run("report", "--ledger", ledger).count("unknown") == 4


def test_names_stay_text(run, ledger, database):
    names = ["=1+1", " @SUM(A1)", "-2", "+3", "a;=4", "x', 'y\"; --", "[red]é中[/]"]
    for name in names:
        add_key(ledger, name, team=name)
    commit(database, rows=[row(9 - n, key_id=n + 1, model=name, saved_joules=-1.0) for n, name in enumerate(names)])
    safe = ["'=1+1", "' @SUM(A1)", "'-2", "'+3", "a;'=4", "x', 'y\";' --", names[-1]]
    for options in (["--csv"], ["--requests"]):
        lines = list(csv.DictReader(io.StringIO(run("report", "--ledger", ledger, *options))))
        assert {(line["key"], line["team"], line["model"]) for line in lines} == {(name,) * 3 for name in safe}
        assert {line["saved_joules"] for line in lines} == {"-1.0"}
    assert [group["key"] for group in run("report", "--ledger", ledger, "--json")["by_key"]] == names
    assert names[-1] in run("report", "--ledger", ledger, "--by", "key,team")


@pytest.mark.parametrize("code", ["profile_mismatch", "profile_unverified"])
def test_every_form_of_report_says_when_the_profile_may_not_fit(run, ledger, database, code):
    commit(database, rows=[row(model="right"), row(model="wrong", profile_warning=code)])
    assert run("report", "--ledger", ledger, "--json")["warnings"] == [code]
    assert "1 request priced with a profile" in run("report", "--ledger", ledger)
    for form, mark in (([], "*"), (["--csv"], code), (["--requests"], code)):
        lines = run("report", "--ledger", ledger, *form).splitlines()
        assert [mark in line for name in ("right", "wrong") for line in lines if name in line] == [False, True]


def test_the_list_of_keys_marks_spending_for_which_the_profile_may_not_fit(run, ledger, database):
    for name, period in (("daily", "day"), ("forever", "total")):
        add_key(ledger, name, 1000, period)
    long_ago = time.time() - 3 * 86400
    commit(database, rows=[row(at=long_ago, key_id=key_id, profile_warning="profile_mismatch") for key_id in (1, 2)])
    listing = run("keys", "list", "--ledger", ledger, "--json")["keys"]
    assert [key["warnings"] for key in listing] == [[], ["profile_mismatch"]]
    daily, forever, _, note = run("keys", "list", "--ledger", ledger).splitlines()[-4:]
    assert ("*" in daily, "*" in forever, "profile_mismatch" in note) == (False, True, True)


def test_idle_is_in_the_headline_and_has_its_own_lines(run, filled):
    report = run("report", "--ledger", filled, "--price-per-kwh", "3.6", "--json")
    assert (report["total"]["energy_joules"], report["total"]["cost"]) == pytest.approx((4.1e6, 4.1))
    assert "4.10 at 3.6 a kWh, with the metered idle" in run("report", "--ledger", filled, "--price-per-kwh", "3.6")
    for by in ("team", "month", "upstream,day"):
        lines = list(csv.DictReader(io.StringIO(run("report", "--ledger", filled, "--by", by, "--csv"))))
        assert sum(float(line["energy_joules"]) for line in lines) == 4.1e6
        assert [float(line["energy_joules"]) for line in lines if line["kind"] == "idle"] == [5e5]


def test_idle_is_shared_among_those_who_used_that_meters_gpus(run, ledger, database):
    for name in ("a", "b", "c"):
        add_key(ledger, name, team=f"team {name}")
    used = [row(30, DAY, key_id=1), row(10, DAY + 86400, key_id=2), row(500, DAY, key_id=3, upstream="other")]
    idle = {
        (DAY // 3600 + hours, "u"): (60, 0, joules, joules, 0, 0) for hours, joules in ((0, 100), (72, 300), (900, 7))
    }
    commit(database, rows=used, amendments=[Amendment(each, each.corrected_joules) for each in used], meters=idle)
    report = run("report", "--ledger", ledger, "--share-idle", "--json")
    assert {g["team"]: g["energy_joules"] for g in report["idle_by_team"]} == {"team a": 300, "team b": 100, None: 7}
    one = run("report", "--ledger", ledger, "--share-idle", "--team", "team b", "--json")
    assert (one["requests"], one["idle_joules"], one["total"]["energy_joules"]) == (1, 100, 110)
    assert "no key of the team" in run("report", "--ledger", ledger, "--team", "z", status=2)


def test_totals_by_upstream_are_those_of_the_hourly_totals(run, ledger, database):
    random, rows = Random(0), []
    for _ in range(200):
        choices = {"upstream": "uvw", "model": "mn", "concurrency": [1.0, 2.0, None], "shadow": [False, True]}
        choices |= {"saved_joules": [None, -3.0, 8.0], "reserved_joules": [None, 5.0, 50.0]}
        choices["profile_warning"] = [None, "profile_mismatch", "profile_unverified"]
        fields = {name: random.choice(options) for name, options in choices.items()}
        rows.append(row(random.uniform(1, 20), DAY + random.uniform(0, 40 * 86400), **fields))
    amendments = [
        Amendment(each, each.profile_joules * (2 if each.upstream == "u" else 1))
        for each in rows[::2]
        if each.concurrency
    ]
    commit(database, rows=rows, amendments=amendments)
    by_month, split = (run("report", "--ledger", ledger, "--by", by, "--json") for by in ("month", "month,upstream"))
    assert [group["month"] for group in by_month["by_month"]] == ["2024-10", "2024-11"]
    for name in SUMS:
        assert sum(group[name] for group in split["by_month_upstream"]) == pytest.approx(by_month[name]), name
    assert {each["upstream"]: each["against_profile"] for each in split["drift"]} == {"u": 1, "v": 0, "w": 0}


def test_a_config_gives_the_ledger_and_its_factors(run, filled, tmp_path):
    settings = {"accounting": {"ledger": filled, "pue": 2, "price_per_kwh": 1}, "models": [{"upstreams": ["http://e"]}]}
    (config := tmp_path / "gateway.json").write_text(json.dumps(settings))
    assert run("report", "--config", str(config), "--json")["cost"] == 2
    assert run("report", "--config", str(config), "--pue", "1.5", "--json")["cost"] == 1.5
