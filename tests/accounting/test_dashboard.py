import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import aiohttp
import pytest
from aiohttp import web
from playwright.sync_api import expect

from serving.ledger.opening import opened
from serving.savings.suggestions import Suggestion
from tests.accounting.books import add_key, commit, row
from tests.accounting.browser import chromium, sign_in
from tests.accounting.rig import FaultyEngine, model

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>'
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page.context.browser


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
        assert errors == []
        assert not re.search(r"NaN|undefined|null|Infinity", page.inner_text("body"))


def tile(page, label):
    return page.locator(".tiles .card", has=page.get_by_text(label, exact=True))


def until_drawn(page, chart, dataset, points):
    for _ in range(300):
        if (
            page.evaluate(f"Chart.getChart('{chart}')?.data.datasets[{dataset}].data.filter((p) => p.y).length")
            in points
        ):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"{chart} was not drawn")


def test_each_reader_sees_their_own_traffic_with_names_as_text(page, sqlite_ledger, engines, gateways):
    admin = add_key(sqlite_ledger, "root", admin=True)
    odd = add_key(sqlite_ledger, MARKUP, joules=1e4, team=MARKUP)
    settings = model(engines(paces=True), MARKUP, metered=True, upstream={"name": MARKUP}, pace_ms=20)
    gateway = gateways(settings, ledger=sqlite_ledger, pue=1.2, grid_gco2e_per_kwh=300)
    with ThreadPoolExecutor() as pool:
        for key in (admin, admin, odd):
            pool.submit(gateway.ask, key, model=MARKUP, max_tokens=60, stream=True)
            time.sleep(0.3)
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))

    page.goto(f"{gateway.url}/")
    assert f"{gateway.url}/dashboard" == page.url and any(page.url in line for line in gateway.log)
    sign_in(page, "wrong é")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    sign_in(page, admin)
    until_drawn(page, "map", 0, [3])
    until_drawn(page, "power", 0, range(1, 999))
    for part in ("#by-team", "#by-key", "#by-model", "#budgets", "#upstreams", "#model"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("#boundary")).to_contain_text("PUE 1.2; grid factor 300")
    expect(page.locator("#saved-by")).to_contain_text("pacing", timeout=300_000)  # its process gives way to all others
    assert (page.title(), page.locator("img, b").count()) == ("SweetSpot", 0)

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, odd)
    until_drawn(page, "map", 0, [1])
    expect(tile(page, "Requests").locator("strong")).to_have_text("1")
    assert "root" not in page.content() and "pacing" not in page.content()
    assert all(address.startswith(gateway.url) and admin not in address for address in addresses)
    assert gateway.call("/v1/energy/savings", key=odd)[0] == 403


def test_faults_are_plain_to_see_on_a_phone_and_signing_out_needs_no_gateway(page, sqlite_ledger, gateways):
    admin, alert = add_key(sqlite_ledger, "root", admin=True), page.get_by_role("alert")
    page.set_viewport_size(PHONE)
    with FaultyEngine() as engine:
        gateway = gateways(model(engine, upstream={"health_interval_s": 0.2}), ledger=sqlite_ledger)
        page.goto(f"{gateway.url}/dashboard/")
        sign_in(page, admin)
        expect(tile(page, "Status")).to_contain_text("Healthy")
        with ThreadPoolExecutor() as pool:
            held = pool.submit(gateway.ask, admin, service_tier="flex")
            expect(tile(page, "In flight")).to_contain_text("0 running, 1 held")
            gateway.ask(admin, max_tokens=300)
            assert held.result()[0] == 200
        for _ in range(3):
            gateway.ask(admin, fail_with=500)
        expect(alert).to_contain_text("3 of the latest 5 requests failed")
    expect(tile(page, "Status")).to_contain_text("Down")

    page.locator("#boundary").scroll_into_view_if_needed()
    gateway.process.send_signal(signal.SIGSTOP)
    expect(alert).to_contain_text("does not answer")
    expect(alert).to_be_in_viewport()
    expect(tile(page, "Status")).to_contain_text("No answer")
    page.get_by_role("button", name="Sign out").click()
    assert "root" not in page.content() and "requests failed" not in page.content()


def test_many_long_names_can_be_found_and_told_apart(page, sqlite_ledger, engines, gateways):
    admin = add_key(sqlite_ledger, "root", admin=True)
    names = [f"an-agent-with-a-very-long-name-that-differs-only-at-its-end-{n:02}" for n in range(12)]
    secrets = [add_key(sqlite_ledger, name, 36 * 3600, "month", team="many", budget_unit="Wh") for name in names]
    add_key(sqlite_ledger, "big", team="one")
    with opened(sqlite_ledger) as database:
        commit(database, rows=[*(row(3600, key_id=n + 2) for n in range(12)), row(9000, key_id=14), row(5e6, at=1e9)])
    gateway = gateways(model(engines(), metered=True), model(engines(), "unmetered"), ledger=sqlite_ledger)
    page.set_viewport_size(PHONE)
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, admin)
    expect(page.locator("#by-team bdi")).to_have_text(["many", "one"])
    expect(page.locator("#budgets bdi")).to_have_text(names)
    page.select_option("#span", "86400")
    page.select_option("#period", "all")
    page.reload()
    expect(page.locator("#span")).to_have_value("86400")
    expect(tile(page, "Requests").locator("strong")).to_have_text("14")
    expect(tile(page, "Power now")).to_contain_text(re.compile(r"≥ \d+(\.\d)? Wonly the 1 of 2 engines"))
    spilling = (
        "[...document.querySelectorAll('html, .card, .row *')].filter((e) => e.scrollWidth > e.clientWidth + 1).length"
    )
    assert page.evaluate(spilling) == 0

    page.get_by_role("searchbox").fill("END-07")
    for part in ("#by-key", "#budgets"):
        expect(page.locator(f"{part} bdi")).to_have_text([names[7]])
    page.locator("#budgets bdi").select_text()
    assert gateway.ask(secrets[7], max_tokens=10**6)[0] == 429
    expect(page.locator("#refusals")).to_contain_text("energy_budget_exceeded")
    page.locator("#by-key bdi").select_text()
    gateway.ask(secrets[7])
    expect(page.locator("#by-key")).to_contain_text("2 requests")
    assert page.evaluate("getSelection().toString()") == names[7]

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, secrets[7])
    expect(page.locator("#budgets .alarm")).to_contain_text(
        re.compile("35 Wh left.*of 36 Wh.*resets.*1 request refused")
    )


def test_an_empty_dashboard_gives_a_first_step_and_says_what_is_unknown(page, ledger, engines, gateways):
    page.goto(f"{gateways(model(engines()), ledger=ledger).url}/dashboard")
    expect(page.locator("#first-step")).to_contain_text("/v1/chat/completions")
    expect(page.locator("#by-key")).to_contain_text("No requests")
    expect(tile(page, "Power now")).to_contain_text("unknown")


def test_without_a_ledger_the_dashboard_says_how_to_get_one(page, engines, gateways):
    page.goto(f"{gateways(model(engines())).url}/dashboard")
    expect(page.locator("#first-step")).to_contain_text("--ledger")
    expect(tile(page, "Status")).to_contain_text("Healthy")


def test_the_dashboard_says_when_the_profile_is_for_another_system(page, sqlite_ledger, engines, gateways):
    gateway = gateways(model(engines()), model(engines(), MARKUP, profile="qwen2-7b@h100-trtllm"), ledger=sqlite_ledger)
    gateway.ask()
    page.goto(f"{gateway.url}/dashboard")
    expect(page.locator("#by-model")).to_contain_text("1 request")
    expect(page.get_by_role("status")).to_be_hidden()
    gateway.ask(model=MARKUP)
    expect(page.get_by_role("status")).to_contain_text(f"1 request to {MARKUP} is for another model or engine")


def test_two_gateways_on_postgresql_behind_a_proxys_prefix(page, cluster, site, engines, gateways):
    ledger, broken = cluster.new_database(), engines()
    admin, scraper = add_key(ledger, "root", admin=True), add_key(ledger, "scraper", metrics_only=True)
    member, long_ago = add_key(ledger, "quiet", team="old"), time.time() - 40 * 86400
    with opened(ledger) as database:
        commit(database, rows=[row(7.2e6, long_ago, key_id=3), row(36e3, long_ago, key_id=1)])
    upstreams = [{"url": engines().url, "name": f"gpu-{n}"} for n in range(8)]
    upstreams.append(
        {"url": broken.url, "name": "the-last", "health_path": "/energy_metrics", "health_interval_s": 0.1}
    )
    shown, other = (
        gateways(model(broken) | {"upstreams": upstreams}, ledger=ledger),
        gateways(model(engines()), ledger=ledger),
    )

    async def forward(request):
        if not request.path.startswith("/tools/energy/"):
            return web.Response(status=404)
        url, headers = shown.url + request.path_qs.removeprefix("/tools/energy"), request.headers
        async with aiohttp.request("GET", url, headers=headers, allow_redirects=False) as answer:
            return web.Response(body=await answer.read(), status=answer.status, headers=answer.headers)

    proxy, alert = site.engine(), page.get_by_role("alert")
    proxy.handler = forward
    for address in ("", "dashboard/"):
        page.goto(f"http://127.0.0.1:{proxy.port}/tools/energy/{address}")
        assert page.url.endswith("/tools/energy/dashboard")
    sign_in(page, scraper)
    expect(alert).to_contain_text("metrics")
    sign_in(page, member)
    until_drawn(page, "map", 0, [1])  # its one request is weeks old
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, admin)

    for _ in range(3):
        other.ask(admin, fail_with=400)
    expect(tile(page, "Failed")).to_contain_text("0of the latest 3 requests")
    expect(tile(page, "Status")).to_contain_text("Healthy")
    for _ in range(3):
        other.ask(admin, fail_with=500)
    expect(tile(page, "Status")).to_contain_text("Failing")
    other.ask(admin)
    expect(tile(page, "Status")).to_contain_text("Healthy")
    broken.meter_works = False
    expect(alert).to_contain_text("the-last")
    expect(page.locator("#upstreams bdi").first).to_have_text("the-last")
    expect(page.get_by_role("heading", name="This gateway's engines")).to_have_attribute("data-length", "9")

    page.select_option("#period", "all")
    expect(page.locator("#by-key .value")).to_have_text([re.compile(r"^2 kWh"), re.compile(r"^0\.01\d* kWh")])
    assert other.ask(member, max_tokens="many")[0] == 400
    page.get_by_role("searchbox").fill("nobody")
    expect(page.locator("#refusals")).to_have_text("Nothing matches the search.")
    page.route("**/usage?*", lambda route: None)  # it never answers
    page.select_option("#period", "yesterday")
    expect(page.locator("#by-key")).to_have_text("Adding up…")
    expect(page.locator("#totals")).to_be_empty()


def test_a_suggestion_says_how_long_it_keeps_the_first_word_back(page, sqlite_ledger, engines, gateways, run):
    admin = add_key(sqlite_ledger, "root", admin=True)
    gateway = gateways(model(engines()), ledger=sqlite_ledger)
    gateway.ask(admin)
    unread = Suggestion("m", "unread_pace_ms: 10", "Set it.", 50, 0.25, 0.1, 1.5, 2, 3)
    savings = run("savings", "--ledger", sqlite_ledger, "--json") | {"suggestions": [asdict(unread)]}
    page.route("**/savings?*", lambda route: route.fulfill(json=savings | {"notes": [], "at": time.time()}))
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, admin)
    expect(page.locator("#suggestions")).to_contain_text("The first word takes up to +1.5 s")
