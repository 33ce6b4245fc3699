// What happened in the chosen period: usage, refusals and savings.

import { blank, count, energy, fill, html, number, percent, requests, rows, signed, tile, unitFor } from "./text.js";

const PROFILE_WARNINGS = {
  profile_mismatch: "is for another model or engine",
  profile_unverified: "could not be checked against the engine",
};

/** The query for a period, whose days are in UTC like the ledger's. */
export function daysOf(period) {
  const today = new Date();
  const [year, month, date] = [today.getUTCFullYear(), today.getUTCMonth(), today.getUTCDate()];
  const day = (...parts) => new Date(Date.UTC(year, ...parts)).toISOString().slice(0, 10);
  const days = {
    today: { since: day(month, date) },
    yesterday: { since: day(month, date - 1), until: day(month, date - 1) },
    week: { since: day(month, date - 6) },
    month: { since: day(month, 1) },
    "last-month": { since: day(month - 1, 1), until: day(month, 0) },
  };
  return new URLSearchParams(days[period] ?? {});
}

function drawTotals(usage) {
  const whole = usage.total ?? usage;
  const idle = usage.total ? "with idle" : "without idle";
  const metered = usage.energy_joules ? `${percent(usage.metered_joules / usage.energy_joules)} of the requests' energy is metered` : "";
  const perToken = usage.output_tokens ? `${number(usage.energy_joules / usage.output_tokens)} J an output token, without idle` : "";
  const grams = whole.co2e_grams;
  fill(
    "totals",
    tile(`Energy, ${idle}`, energy(whole.energy_joules), metered),
    usage.total && tile("Of which idle", energy(usage.idle_joules), `${percent(usage.idle_joules / whole.energy_joules || 0)}, charged to nobody`),
    usage.unseen_joules > 0 && tile("Of which unseen", energy(usage.unseen_joules), "work that no gateway priced, charged to nobody"),
    tile("Requests", count(usage.requests), perToken),
    whole.cost !== null && tile(`Cost, ${idle}`, number(whole.cost), `at ${usage.price_per_kwh} a kWh`),
    grams !== null && tile(`CO₂e, ${idle}`, grams < 1e3 ? `${number(grams)} g` : `${number(grams / 1e3)} kg`, `at a PUE of ${usage.pue}`),
  );
}

/** With no figures, `absence` says why. */
export function drawUsage(usage, matches, absence) {
  if (!usage) {
    for (const id of ["totals", "profile-warning"]) fill(id);
    for (const id of ["by-team", "by-key", "by-model", "refusals"]) blank(id, absence);
    return;
  }
  drawTotals(usage);
  const teams = new Map(usage.keys.map(({ name, team }) => [name, team]));
  for (const by of ["team", "key", "model"]) {
    const groups = usage[`by_${by}`].map((group) => ({ team: teams.get(group.key), ...group }));
    const unit = unitFor(groups.map((group) => group.energy_joules));
    const describe = (group) => ({
      name: group[by] ?? `(no ${by})`,
      value: energy(group.energy_joules, unit),
      note: [requests(group.requests), by === "key" && group.team].filter(Boolean).join(" · "),
      share: group.energy_joules / usage.energy_joules,
    });
    rows(`by-${by}`, groups, describe, "No requests in this period.", matches);
  }
  const refusal = ({ key, code, shadow, requests: n }) => ({
    name: key ?? "(no key)",
    value: requests(n),
    note: shadow ? `${code}, if shadow mode were off` : code,
  });
  rows("refusals", usage.refusals, refusal, "None.", matches);

  const sentences = usage.warnings.map((code) => {
    const models = usage.by_model.filter((group) => group.warnings.includes(code)).map((group) => group.model);
    return `The profile that priced ${requests(usage[`${code}_requests`])} to ${models.join(", ")} ${PROFILE_WARNINGS[code]} (${code}). `;
  });
  fill("profile-warning", ...sentences);
  const grid = usage.grid_gco2e_per_kwh === null ? "not set" : `${usage.grid_gco2e_per_kwh} g CO₂e a kWh`;
  fill("boundary", `${usage.boundary}. PUE ${usage.pue}; grid factor ${grid}. Periods are days in UTC; the chart is in your time.`);
}

/** With no figures, `absence` says why. */
export function drawSavings(savings, absence) {
  if (!savings?.requests) {
    const text = absence ?? savings?.notes.at(-1) ?? "No requests in this period.";
    fill("saved", html("p", { class: "muted" }, text));
    for (const id of ["saved-by", "suggestions"]) blank(id, text);
    return;
  }
  const parts = Object.entries(savings.saved_joules_by).filter(([, joules]) => joules);
  const range = `${energy(savings.saved_low_joules)} to ${energy(savings.saved_high_joules)}`;
  fill(
    "saved",
    html("small", {}, `Saved against stock serving (simulated at ${new Date(1000 * savings.at).toLocaleTimeString()})`),
    html("strong", {}, parts.length ? `${energy(savings.saved_joules)}, or ${percent(savings.saved_share)}` : "Nothing yet"),
    html("p", {}, `For ${requests(savings.requests)} the GPUs drew ${energy(savings.total.energy_joules)} (${savings.energy_source}), and would have drawn ${energy(savings.baseline_joules)}.`),
    parts.length > 0 && html("p", { class: "muted" }, `The saving's range is ${range}.`),
    ...savings.notes.map((note) => html("p", { class: "muted" }, note)),
  );
  const most = Math.max(...parts.map(([, joules]) => joules));
  const part = ([name, joules]) => ({ name: name.replace("_", " "), value: energy(joules, unitFor(parts.map(([, each]) => each))), share: joules / most });
  rows("saved-by", parts, part, "No feature has saved anything yet.");
  const suggestion = (each) => ({
    name: html("code", {}, each.setting),
    value: `saves ${energy(each.saved_joules, unitFor(savings.suggestions.map((other) => other.saved_joules)))} (${percent(each.saved_share)})`,
    note: html(
      "span",
      {},
      `On ${each.model}, answers take ${signed(each.added_latency_p50_s, 1)} s at the median and ${signed(each.added_latency_p95_s, 1)} s at the 95th percentile. `,
      `The first word takes up to ${signed(each.added_first_word_p95_s, 1)} s at the 95th percentile. `,
      ...each.how.split("`").map((text, index) => (index % 2 ? html("code", {}, text) : text)),
    ),
  });
  rows("suggestions", savings.suggestions, suggestion, "No setting that was tried saves more.");
}
