// Elements and SVG charts. Data only ever becomes text nodes and attribute values, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const text = (x, y, anchor, content, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, content);
const path = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const count = (value) => value.toLocaleString("en");

export function scaled(value, unit) {
  const power = Math.min(3, Math.max(0, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
  return `${number(value / 1000 ** power)} ${["", "k", "M", "G"][power]}${unit}`;
}

const clock = (time, seconds) =>
  new Date(time * 1000).toLocaleTimeString("en-GB", { timeStyle: seconds ? "medium" : "short" });

function show(container, height, label, ...children) {
  const size = { width: "100%", height, role: "img", "aria-label": label };
  container.replaceChildren(svg("svg", size, ...children));
}

// A missing value breaks the line: unknown is not drawn as zero.
function runs(points, field) {
  const found = [[]];
  for (const point of points) {
    if (point[field] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

export function timeChart(container, points, series, { height, format, label }) {
  const [left, right, top, bottom] = [52, Math.max(120, container.clientWidth - 6), 8, height - 22];
  const peak = Math.max(1, ...series.flatMap(({ field }) => points.map((point) => point[field])));
  const decade = 10 ** Math.floor(Math.log10(peak / 4));
  const tick = [1, 2, 2.5, 5, 10].map((m) => m * decade).find((step) => peak / step <= 5);
  const ticks = Math.ceil(peak / tick);
  const [first, last] = [points[0].time, points.at(-1).time];
  const x = (time) => left + ((time - first) / (last - first)) * (right - left);
  const y = (value) => bottom - (value / (ticks * tick)) * (bottom - top);

  const parts = [];
  for (let i = 0; i <= ticks; i++) {
    parts.push(svg("line", { class: "grid", x1: left, x2: right, y1: y(i * tick), y2: y(i * tick) }));
    parts.push(text(left - 7, y(i * tick) + 4, "end", format(i * tick)));
  }
  const every = [60, 120, 300, 600, 1800, 3600, 7200, 14400].find((s) => x(first + s) - left > 60) ?? 28800;
  for (let time = Math.ceil(first / every) * every; x(time) < right - 14; time += every) {
    parts.push(text(x(time), bottom + 16, "middle", clock(time)));
  }
  for (const { field, name } of series) {
    for (const run of runs(points, field)) {
      const line = path([run[0], ...run].map((point) => [x(point.time), y(point[field])]));
      const area = `${line}V${bottom}H${x(run[0].time)}Z`;
      parts.push(svg("g", { class: name }, svg("path", { class: "area", d: area }), svg("path", { class: "line", d: line })));
    }
  }
  const width = (right - left) / points.length;
  for (const point of points) {
    const values = series.map(({ field, name }) => `${name} ${point[field] === null ? "unknown" : format(point[field])}`);
    const box = { class: "probe", x: x(point.time) - width / 2, y: top, width, height: bottom - top };
    parts.push(svg("rect", box, svg("title", {}, `${clock(point.time, true)}: ${values.join(", ")}`)));
  }
  show(container, height, label, ...parts);
}

const SHADES = [[250, 252, 232], [190, 229, 196], [112, 190, 190], [72, 132, 180], [62, 72, 136]];

function shade(fraction) {
  const position = Math.min(1, Math.max(0, fraction)) * (SHADES.length - 1);
  const index = Math.min(SHADES.length - 2, Math.floor(position));
  return `rgb(${SHADES[index].map((from, c) => Math.round(from + (SHADES[index + 1][c] - from) * (position - index)))})`;
}

export function sweetSpotMap(container, { lengths, joules_per_token: grid, sweet_spot: spots, fitted }, requests) {
  const height = 356;
  const [left, right, top, bottom] = [56, Math.max(120, container.clientWidth - 78), 4, height - 40];
  const [least, most] = [lengths[0], lengths.at(-1)];
  const cells = lengths.length;
  const place = (tokens) => {
    const along = Math.log(Math.min(most, Math.max(least, tokens)) / least) / Math.log(most / least);
    return (0.5 + along * (cells - 1)) / cells;
  };
  const x = (tokens) => left + place(tokens) * (right - left);
  const y = (tokens) => bottom - place(tokens) * (bottom - top);
  const [width, tall] = [(right - left) / cells, (bottom - top) / cells];
  const cheapest = Math.max(1e-5, Math.min(...grid.flat()));
  const range = Math.max(2, Math.min(1000, Math.max(...grid.flat()) / cheapest));

  const parts = [];
  const tile = (x, y, width, height, fraction) =>
    parts.push(svg("rect", { x, y, width, height, fill: shade(fraction), "shape-rendering": "crispEdges" }));
  lengths.forEach((input, i) => {
    lengths.forEach((output, o) => {
      const fraction = Math.log(Math.max(1, grid[i][o] / cheapest)) / Math.log(range);
      tile(x(input) - width / 2, y(output) - tall / 2, width + 0.5, tall + 0.5, fraction);
    });
  });
  for (let tokens = least; tokens <= most; tokens *= 4) {
    parts.push(text(x(tokens), bottom + 15, "middle", count(tokens)), text(left - 5, y(tokens) + 4, "end", count(tokens)));
  }
  const middle = (top + bottom) / 2;
  const upright = (at, content) => text(at, middle, "middle", content, { transform: `rotate(-90 ${at} ${middle})` });
  parts.push(text((left + right) / 2, bottom + 32, "middle", "input tokens"), upright(10, "output tokens"));
  for (let i = 0; i < 50; i++) {
    tile(right + 12, bottom - ((i + 1) * (bottom - top)) / 50, 10, (bottom - top) / 50 + 0.5, i / 49);
  }
  for (let power = Math.ceil(Math.log10(cheapest)); 10 ** power <= cheapest * range; power++) {
    const at = bottom - (Math.log(10 ** power / cheapest) / Math.log(range)) * (bottom - top);
    parts.push(text(right + 26, Math.max(12, at + 4), "start", number(10 ** power)));
  }
  parts.push(upright(right + 72, "joules per output token, at full load"));

  const [[fewestIn, mostIn], [fewestOut, mostOut]] = fitted;
  parts.push(svg("path", { class: "fitted", d: `M${x(fewestIn)},${y(fewestOut)}H${x(mostIn)}V${y(mostOut)}H${x(fewestIn)}Z` }));
  const curve = lengths.flatMap((input, i) => (spots[i] >= least && spots[i] <= most ? [[x(input), y(spots[i])]] : []));
  if (curve.length) parts.push(svg("path", { class: "spot", d: path(curve) }));
  for (const request of requests) {
    const dot = { class: request.truncated ? "request cut" : "request", r: 2.8 };
    const title = `${count(request.input_tokens)} in, ${count(request.output_tokens)} out: ${scaled(request.energy_joules, "J")}`;
    parts.push(svg("circle", { ...dot, cx: x(request.input_tokens), cy: y(request.output_tokens) }, svg("title", {}, title)));
  }
  show(container, height, "Recent requests on the map of joules per output token", ...parts);
}

// rows: [{ name, note, value, parts: { className: fraction of the track } }]
export function bars(container, rows, empty) {
  const bar = ({ name, note, value, parts }) => {
    const pieces = Object.entries(parts).map(([kind, fraction]) => {
      const piece = html("i", { class: kind });
      piece.style.width = `${100 * Math.max(0, Math.min(1, fraction || 0))}%`;
      return piece;
    });
    const label = [html("bdi", { title: name }, name), html("bdi", { class: "muted" }, note ?? "")];
    label.push(html("span", { class: "value" }, value));
    return html("div", {}, html("div", { class: "label" }, ...label), html("div", { class: "track" }, ...pieces));
  };
  container.replaceChildren(...(rows.length ? rows.map(bar) : [html("p", { class: "muted" }, empty)]));
}
