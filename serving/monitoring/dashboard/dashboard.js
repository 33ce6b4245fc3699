// Fetches /v1/energy/overview every few seconds and draws it.

import { bars, count, html, number, scaled, sweetSpotMap, timeChart } from "./charts.js";

const REFRESH_MS = 3000;
const MOST_BARS = 8;
const STORED_KEY = "sweetspot-key";
const WARNINGS = {
  profile_mismatch: "is for another model or engine",
  profile_unverified: "could not be checked against the engine",
};

const $ = (id) => document.getElementById(id);
const joules = (value) => scaled(value, "J");
const watts = (value) => scaled(value, "W");
const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const requests = (n) => `${count(n)} request${n === 1 ? "" : "s"}`;

let latest = null;
let timer = null;
let asked = 0;

function tile(label, value, note) {
  const parts = [html("small", {}, label), html("strong", {}, value), html("small", {}, note)];
  return html("div", { class: "card" }, ...parts);
}

function powerTile(now) {
  const load = `${now.in_flight.toFixed(1)} in flight`;
  if (now.metered_watts !== null) return tile("Power", watts(now.metered_watts), `metered, ${load}`);
  if (now.estimated_watts) return tile("Power", watts(now.estimated_watts), `estimated, ${load}`);
  return tile("Power", "unknown", `no meter reading, ${load}`);
}

function truncationTile(today) {
  const shadow = `shadow mode would save ${joules(today.shadow_saved_joules)}`;
  const note = `estimated, in ${requests(today.truncated_requests)}`;
  return tile("Saved by truncation today", joules(today.saved_joules), today.shadow_requests ? `${note}; ${shadow}` : note);
}

function drawTiles({ today, timeline }) {
  const metered = today.energy_joules ? `, ${percent(today.metered_joules / today.energy_joules)} metered` : "";
  const perToken = today.output_tokens ? `${number(today.energy_joules / today.output_tokens)} J per output token` : "";
  const tiles = [
    tile("Energy of requests today", joules(today.energy_joules), `${number(today.energy_kwh)} kWh${metered}`),
    tile("Requests today", count(today.requests), perToken),
    truncationTile(today),
  ];
  if (timeline) {
    tiles.unshift(powerTile(timeline.at(-1)));
    const idle = today.idle_joules;
    const note = idle === null ? "needs a meter" : `${percent(idle / today.meter.meter_joules)} of the meters' total`;
    tiles.push(tile("Idle energy today", idle === null ? "unknown" : joules(idle), note));
  }
  if (today.co2e_grams !== null) tiles.push(tile("CO₂e of requests today", scaled(today.co2e_grams, "g"), `at PUE ${today.pue}`));
  if (today.cost !== null) tiles.push(tile("Cost of requests today", number(today.cost), `at ${today.price_per_kwh} a kWh`));
  $("tiles").replaceChildren(...tiles);
}

function drawTime({ timeline }) {
  $("time").hidden = !timeline;
  if (!timeline) return;
  const power = [{ field: "estimated_watts", name: "estimated" }, { field: "metered_watts", name: "metered" }];
  timeChart($("power"), timeline, power, { height: 200, format: watts, label: "Power over time" });
  const load = [{ field: "in_flight", name: "load" }];
  timeChart($("load"), timeline, load, { height: 138, format: number, label: "Requests in flight over time" });
}

function drawMap({ models, recent }) {
  const choice = $("model");
  if (models.map(({ model }) => model).join() !== [...choice.options].map(({ value }) => value).join()) {
    choice.replaceChildren(...models.map(({ model }) => html("option", { value: model }, model)));
  }
  const map = models[choice.selectedIndex];
  const shown = recent.filter(({ model }) => model === map.model);
  sweetSpotMap($("map"), map, shown);
  $("map-note").textContent = `of ${map.profile}`;
}

function drawEnergy(container, groups, describe) {
  const rows = groups.slice(0, MOST_BARS).map((group) => ({ ...group, ...describe(group) }));
  const rest = groups.slice(MOST_BARS);
  if (rest.length) {
    const sums = ["energy_joules", "metered_joules", "estimated_joules"].map((field) => [
      field,
      rest.reduce((sum, group) => sum + group[field], 0),
    ]);
    rows.push({ name: `${count(rest.length)} more`, ...Object.fromEntries(sums) });
  }
  const most = Math.max(...rows.map((row) => row.energy_joules));
  for (const row of rows) {
    row.value = joules(row.energy_joules);
    row.parts = { metered: row.metered_joules / most, estimated: row.estimated_joules / most };
  }
  bars(container, rows, "No requests yet today.");
}

function drawBudgets({ budgets }) {
  const used = (key) => (key.budget_joules ? key.spent_joules / key.budget_joules : 1);
  const budgeted = [...budgets].sort((a, b) => used(b) - used(a));
  const rows = budgeted.slice(0, MOST_BARS).map((key) => ({
    name: key.name,
    note: key.budget_period === "total" ? "in total" : `per ${key.budget_period}`,
    value: `${joules(key.spent_joules)} of ${joules(key.budget_joules)}`,
    parts: { [used(key) >= 0.9 ? "spent-out" : "metered"]: used(key), reserved: key.reserved_joules / key.budget_joules },
  }));
  bars($("budgets"), rows, "No key has a budget.");
  const hidden = budgeted.length - rows.length;
  if (hidden) $("budgets").append(html("small", {}, `${count(hidden)} more, each with a smaller part spent.`));
}

function drawUpstreams({ upstreams }) {
  $("engines").hidden = !upstreams;
  const row = ({ name, profile, in_flight: inFlight, meter, drift }) =>
    html(
      "tr",
      {},
      html("td", { title: profile }, name),
      html("td", {}, count(inFlight)),
      html("td", { class: meter === "failing" ? "alarm" : "" }, meter ?? "none"),
      html("td", {}, drift === null ? "unknown" : `${drift < 0 ? "−" : "+"}${Math.abs(100 * drift).toFixed(1)}%`),
    );
  $("upstreams").replaceChildren(...(upstreams ?? []).map(row));
}

function drawWarnings({ today }) {
  const sentences = today.warnings.map((code) => {
    const models = today.by_model.filter((group) => group.warnings.includes(code)).map((group) => group.model);
    const priced = `${requests(today[`${code}_requests`])} today to ${models.join(", ")}`;
    return `The profile that priced ${priced} ${WARNINGS[code]} (${code}).`;
  });
  $("profile-warning").hidden = !sentences.length;
  $("profile-warning").textContent = [...sentences, "Those estimates describe the profile's system."].join(" ");
}

function draw() {
  if (!latest) return;
  const { today, viewer } = latest;
  $("viewer").textContent = viewer ? `${viewer.name}${viewer.admin ? "" : " (its own usage only)"}` : "";
  drawWarnings(latest);
  drawTiles(latest);
  drawTime(latest);
  drawMap(latest);
  drawEnergy($("by-key"), today.by_key_team, ({ key, team }) => ({ name: key ?? "(no key)", note: team }));
  drawEnergy($("by-model"), today.by_model, (group) => ({ name: group.model, note: requests(group.requests) }));
  drawBudgets(latest);
  drawUpstreams(latest);
  const grid = today.grid_gco2e_per_kwh === null ? "not set" : `${today.grid_gco2e_per_kwh} g CO₂e a kWh`;
  $("boundary").textContent =
    `${today.boundary}. PUE ${today.pue}; grid factor ${grid}. Today is the day in UTC; the charts are in your time.`;
}

function notify(message) {
  $("notice").hidden = !message;
  $("notice").textContent = message ?? "";
}

function askForKey(message) {
  sessionStorage.removeItem(STORED_KEY);
  latest = null;
  $("viewer").textContent = "";
  $("content").hidden = $("sign-out").hidden = $("profile-warning").hidden = true;
  $("sign-in").hidden = false;
  $("key").focus();
  notify(message);
}

async function ask(key) {
  try {
    const response = await fetch(`v1/energy/overview?span_s=${$("span").value}`, {
      headers: key ? { authorization: `Bearer ${encodeURIComponent(key)}` } : {},
      signal: AbortSignal.timeout(20000),
    });
    return { status: response.status, body: await response.json() };
  } catch {
    return { status: 0, body: { error: { message: "The gateway does not answer. These figures may be out of date." } } };
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++asked;
  const key = sessionStorage.getItem(STORED_KEY);
  const { status, body } = await ask(key);
  if (mine !== asked) return;
  if (status === 401) return askForKey(key && "That key is unknown or revoked.");
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  $("content").classList.toggle("stale", status !== 200);
  if (status !== 200) return notify(body.error?.message ?? `The gateway answered ${status}.`);
  notify(body.ledger === "ok" ? null : "The ledger takes no writes. Keys with a budget are refused, and totals lag.");
  $("sign-in").hidden = true;
  $("sign-out").hidden = !key;
  $("content").hidden = false;
  latest = body;
  draw();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(STORED_KEY, $("key").value.trim());
  $("key").value = "";
  refresh();
});
$("sign-out").addEventListener("click", () => {
  sessionStorage.removeItem(STORED_KEY);
  refresh();
});
$("span").addEventListener("change", refresh);
$("model").addEventListener("change", draw);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", () => document.hidden || !$("sign-in").hidden || refresh());
refresh();
