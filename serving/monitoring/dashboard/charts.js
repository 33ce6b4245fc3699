// The two charts, drawn by Chart.js.

import { $, count, energy, number, watts } from "./text.js";

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function draw(id, type, datasets, options) {
  Chart.defaults.color = color("muted");
  Chart.defaults.borderColor = color("rule");
  const chart = Chart.getChart(id) ?? new Chart($(id), { type, data: { datasets } });
  chart.data.datasets.forEach((dataset, index) => Object.assign(dataset, datasets[index]));
  const legend = { labels: { boxWidth: 10, boxHeight: 10 } };
  chart.options = { ...options, animation: false, maintainAspectRatio: false, plugins: { legend, ...options.plugins } };
  chart.update();
}

export function clearCharts() {
  for (const chart of Object.values(Chart.instances)) chart.destroy();
}

export function drawPower(timeline, spanS) {
  const clock = (time, second) => new Date(1000 * time).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", second });
  const line = (label, field, name, more) => ({
    label,
    data: timeline.map((point) => ({ x: point.time, y: point[field] })),
    borderColor: color(name),
    backgroundColor: color(name),
    borderWidth: 1.8,
    pointRadius: 0,
    ...more,
  });
  const datasets = [
    line("metered", "metered_watts", "good"),
    line("estimated, without idle", "estimated_watts", "caution"),
    line("requests in flight", "in_flight", "load", { yAxisID: "load", borderWidth: 1 }),
  ];
  const ticks = { callback: (time) => clock(time), maxRotation: 0, autoSkipPadding: 24, includeBounds: false };
  const label = ({ dataset, parsed }) => `${dataset.label}: ${(dataset.yAxisID === "load" ? number : watts)(parsed.y)}`;
  draw("power", "line", datasets, {
    interaction: { mode: "index", intersect: false },
    scales: {
      x: { type: "linear", min: timeline[0].time, max: timeline.at(-1).time, ticks: { ...ticks, stepSize: 60 * Math.ceil(spanS / 360) } },
      y: { beginAtZero: true, suggestedMax: 10, ticks: { callback: watts, maxTicksLimit: 6 } },
      load: { position: "right", beginAtZero: true, suggestedMax: 1, grid: { display: false }, ticks: { color: color("load"), maxTicksLimit: 6 } },
    },
    plugins: { tooltip: { callbacks: { title: ([{ parsed }]) => clock(parsed.x, "2-digit"), label } } },
  });
}

export function drawMap(model, recent) {
  const points = (label, truncated, name) => ({
    label,
    data: recent.filter((each) => each.truncated === truncated).map((each) => ({ x: each.input_tokens, y: each.output_tokens, ...each })),
    backgroundColor: color(name),
  });
  const spot = model.sweet_spot.filter(([, y]) => y).map(([x, y]) => ({ x, y }));
  const line = { label: "sweet spot", data: spot, showLine: true, pointRadius: 0, borderColor: color("good"), backgroundColor: color("good") };
  const axis = (text) => ({
    type: "logarithmic",
    suggestedMin: 10,
    suggestedMax: 1e4,
    title: { display: true, text },
    ticks: { callback: (value) => (Number.isInteger(Math.log10(value)) ? count(value) : null), maxRotation: 0 },
  });
  const label = ({ raw }) => `${count(raw.x)} in, ${count(raw.y)} out${raw.model ? `: ${energy(raw.energy_joules)}` : ""}`;
  draw("map", "scatter", [points("request", false, "load"), points("truncated", true, "caution"), line], {
    scales: { x: axis("input tokens"), y: axis("output tokens") },
    plugins: { tooltip: { callbacks: { label } } },
  });
}
