// One chart. Chart.js draws the axes and the lines; the shading, the marks, the hover and the zoom are drawn here.

const PALETTE = ["blue", "orange", "green", "purple", "sky", "pink", "brown", "olive"];
const HOLDER_COLOURS = ["red", "orange", "pink", "brown"];
const PART_COLOURS = {
  "parameters": "blue", "buffers": "olive", "gradients": "sky", "optimizer state": "green", "workers": "purple",
  "the rest": "grey", "allocator's free space": "sand", "outside the allocator": "faint",
};
const SWATCH_SHAPES = {limit: "dashed", spilled: "hatched"};
const ROUTINE = ["checkpoint", "resume", "release", "skip"];
const MARK_RADIUS = 9, DOT_RADIUS = 3.5, RUNG_HEIGHT = 18, AXIS_WIDTH = 64;
const NEAR_LIMIT = 4;  // a limit further above the peak would press the curve flat
const FORECAST_SHARE = 0.25;  // of the steps so far, by which the axis is extended
const LEAST_DRAG = 6;
const HATCH_PITCH = 8;

function colourNames(lines) {
  let holders = 0, others = 0;
  return lines.map(({role, name}) => {
    if (role === "limit") return "red";
    if (role === "faint") return "grey";
    if (role === "spilled") return "teal";
    if (role === "part") return PART_COLOURS[name];
    return role === "holder" ? HOLDER_COLOURS[holders++ % HOLDER_COLOURS.length] : PALETTE[others++ % PALETTE.length];
  });
}

// Solid colour is memory in use, so what is on disk is hatched.
function hatching(name) {
  const tile = element("canvas", {width: HATCH_PITCH, height: HATCH_PITCH}), context = tile.getContext("2d");
  context.strokeStyle = colour(name);
  context.stroke(new Path2D(`M0 ${HATCH_PITCH}L${HATCH_PITCH} 0`));
  return context.createPattern(tile, "repeat");
}

// The index of the point that speaks for x, or -1 where the line has none.
function pointAt(line, x, reach) {
  let best = -1;
  line.x.forEach((step, at) => {
    const isInside = step <= x && x <= line.x[at + 1] && line.y[at + 1] !== null;
    if (line.y[at] === null || !(isInside || Math.abs(step - x) <= reach)) return;
    if (line.isHeld) best = step <= x || best < 0 ? at : best;
    else if (isInside && Math.abs(line.x[at + 1] - x) < x - step) best = nearer(best, at + 1);
    else best = nearer(best, at);
  });
  return best;

  // Of the points under the cursor the highest, so that a peak can be read.
  function nearer(old, at) {
    const isUnder = each => Math.abs(line.x[each] - x) <= reach;
    return old < 0 || (isUnder(at) && (!isUnder(old) || line.y[at] > line.y[old])) ? at : old;
  }
}

class ChartPanel {
  // `page` has `zoomTo(axis, zoom)` and `showEvent(number)`.
  constructor(page) {
    this.page = page;
    this.title = element("h2");
    this.legend = element("div", {className: "legend"});
    this.canvas = element("canvas", {role: "img"});
    this.cursor = element("div", {className: "cursor", hidden: true});
    this.tooltip = element("div", {className: "tooltip", hidden: true});
    this.area = element("div", {className: "area"}, this.canvas, this.cursor, this.tooltip);
    this.element = element("section", {className: "chart"}, element("header", {}, this.title, this.legend), this.area);
    this.area.addEventListener("pointerdown", event => this.press(event));
    this.area.addEventListener("pointermove", event => this.move(event));
    this.area.addEventListener("pointerup", event => this.release(event));
    for (const type of ["pointerleave", "pointercancel"]) this.area.addEventListener(type, () => this.leave());
    this.area.addEventListener("dblclick", () => page.zoomTo(this.axis, null));
  }

  show(data, {background, events, range, zoom, showsLimit}) {
    Object.assign(this, {data, background, events, axis: data.axis ?? "step", names: colourNames(data.lines)});
    const [first, last] = zoom ? [zoom.first, zoom.last] : range;
    Object.assign(this.element.dataset, {chart: data.key, first, last});
    this.isSpilled = data.lines[0]?.role === "spilled";
    this.element.classList.toggle("spilled", this.isSpilled);
    this.title.textContent = this.canvas.ariaLabel = data.title;
    const heights = this.heights(), [low, high] = this.verticalRange(heights, first, last, showsLimit);
    const axis = (min, max) => ({
      type: "linear", min, max, grid: {color: colour("grid")}, border: {color: colour("grid")},
      ticks: {color: colour("faint"), includeBounds: false, precision: 0, maxRotation: 0, callback: formatCount},
    });
    const titled = text => ({title: {display: true, text, color: colour("faint"), padding: 0}});
    const options = {
      animation: false, maintainAspectRatio: false, events: [], elements: {point: {radius: 0}},
      plugins: {legend: {display: false}, tooltip: {enabled: false}},
      layout: {autoPadding: false, padding: {top: data.marks && background.rungs?.length ? RUNG_HEIGHT + 4 : 4}},
      scales: {
        x: {...axis(first, last), ...titled(this.axis), afterFit: scale => { scale.paddingRight = 24; }},
        y: {...axis(low, high), ...titled(data.unit ?? "MiB"), afterFit: scale => { scale.width = AXIS_WIDTH; }},
      },
    };
    const drawing = {id: "guardtrain", beforeDatasetsDraw: () => this.drawBehind(), afterDraw: () => this.drawAbove()};
    this.chart ??= new Chart(this.canvas, {type: "line", options, plugins: [drawing]});
    Object.assign(this.chart, {options, data: {datasets: this.datasets(heights)}}).update();
    this.showLegend(high);
  }

  remove() {
    this.chart?.destroy();
    this.element.remove();
  }

  heights() {
    let below = null;
    return this.data.lines.map(({y}) => {
      if (!this.data.isStacked) return y;
      return below = y.map((size, at) => size === null ? null : size + (below?.[at] ?? 0));
    });
  }

  verticalRange(heights, first, last, showsLimit) {
    let low = this.data.isStacked || this.isSpilled ? 0 : Infinity, high = -Infinity;
    this.limits = [];
    this.data.lines.forEach((line, index) => line.x.forEach((x, at) => {
      const y = heights[index][at], isOutside = (line.x[at + 1] ?? x) < first || (line.x[at - 1] ?? x) > last;
      if (y === null || isOutside) return;
      if (line.role === "limit") this.limits.push(y);
      else [low, high] = [Math.min(low, y), Math.max(high, y)];
    }));
    if (low > high) return [0, 1];
    high = Math.max(high, ...this.limits.filter(limit => showsLimit || limit <= NEAR_LIMIT * high));
    const margin = Math.max(0.08 * (high - low), 0.03 * high, 0.5);  // so that noise on a flat curve looks flat
    return [Math.max(0, low - margin), high + margin];
  }

  datasets(heights) {
    const {lines, isStacked, forecast} = this.data;
    const drawn = lines.map((line, index) => ({
      data: line.x.map((x, at) => ({x, y: heights[index][at]})),
      borderColor: colour(this.names[index]),
      backgroundColor: this.isSpilled ? hatching(this.names[index]) : colour(this.names[index]) + (isStacked ? "cc" : ""),
      borderWidth: isStacked ? 0 : line.role === "other" || line.role === "faint" ? 1 : 2,
      borderDash: line.role === "limit" ? [7, 4] : [],
      pointRadius: line.x.length === 1 ? 3 : 0,
      stepped: line.isHeld ? "before" : false,
      fill: (isStacked || this.isSpilled) && (index ? "-1" : "origin"),
    }));
    if (!forecast) return drawn;
    const data = forecast.x.map((x, at) => ({x, y: forecast.y[at]}));
    return [...drawn, {data, borderColor: colour("blue"), borderWidth: 2, borderDash: [2, 4]}];
  }

  showLegend(high) {
    const {lines, forecast, isStacked, marks} = this.data, {validations, epochs} = this.background;
    const limit = this.limits.findLast(each => each <= high) ?? this.limits.at(-1);
    const items = lines.flatMap(({role, name}, index) => {
      if (role === "faint") return [];
      const text = role === "limit" && limit ? `limit: ${formatSize(limit)}${limit > high ? ", far above" : ""}` : name;
      return [[text, this.names[index], isStacked ? "block" : SWATCH_SHAPES[role] ?? "line"]];
    });
    const faint = lines.length - items.length;
    if (faint) items.push([`${faint} more`, "grey", "line"]);
    if (forecast) items.push([forecast.text, "blue", "dotted"]);
    if (marks && validations?.length) items.push(["validation", "validation", "block"]);
    if (marks && epochs?.length) items.push(["epochs, shaded in turn", "epoch", "block"]);
    fill(this.legend, items, () => items.map(([text, name, shape]) => element("span", {}, swatch(name, shape), text)));
  }

  drawBehind() {
    if (!this.chart) return;
    const {ctx, chartArea: {left, right, top, bottom}, scales: {x}} = this.chart;
    const shade = (name, from, to, least) => {
      const [start, stop] = [from, to].map(step => Math.min(right, Math.max(left, x.getPixelForValue(step))));
      ctx.fillStyle = colour(name);
      if (to >= x.min && from <= x.max) ctx.fillRect(start, top, Math.max(least, stop - start), bottom - top);
    };
    const {epochs = [], validations = [], restarts = [], end} = this.background;
    ctx.save();
    epochs.forEach((step, at) => at % 2 || shade("epoch", step, epochs[at + 1] ?? end, 0));
    validations.forEach(step => shade("validation", step, step + 1, 2));
    restarts.forEach(step => shade("faint", step, step, 1));
    Object.assign(ctx, {font: "12px sans-serif", textAlign: "left", textBaseline: "bottom", fillStyle: colour("faint")});
    let free = left;
    for (const at of restarts.map(step => x.getPixelForValue(step)).filter(at => this.data.marks && at < right - 44)) {
      if (at >= free) ctx.fillText("restart", at + 4, bottom - 3);
      free = at >= free ? at + 48 : free;
    }
    ctx.restore();
  }

  drawAbove() {
    this.marks = [];
    if (!this.chart || !this.data.marks) return;
    const {ctx} = this.chart;
    ctx.save();
    Object.assign(ctx, {font: "12px sans-serif", textBaseline: "middle"});
    this.drawRungs();
    ctx.textAlign = "center";
    const own = this.events.filter(event => event.chart === this.data.marks);
    own.sort((one, other) => other.stands - one.stands).forEach(event => this.placeMark(event));
    for (const {x, y, radius, event} of this.marks) {
      ctx.fillStyle = colour(kindColour(event.kind));
      ctx.beginPath();
      ctx.arc(x, y, radius, 0, 2 * Math.PI);
      ctx.fill();
      ctx.fillStyle = colour("paper");
      if (radius === MARK_RADIUS) ctx.fillText(event.number, x, y + 1, 2 * MARK_RADIUS - 3);
    }
    ctx.restore();
  }

  drawRungs() {
    const {ctx, chartArea: {left, right, top}, scales: {x}} = this.chart;
    const labels = [...new Set(this.background.rungs.map(([, , label]) => label))];
    for (const [from, to, label] of this.background.rungs) {
      const start = Math.max(left, x.getPixelForValue(from)), end = Math.min(right, x.getPixelForValue(to));
      if (end <= start) continue;
      ctx.fillStyle = colour(PALETTE[(labels.indexOf(label) + 2) % PALETTE.length]) + "55";
      ctx.fillRect(start, top - RUNG_HEIGHT - 2, end - start, RUNG_HEIGHT);
      ctx.fillStyle = colour("ink");
      if (ctx.measureText(label).width + 10 < end - start) ctx.fillText(label, start + 5, top - RUNG_HEIGHT / 2 - 1);
    }
  }

  // A numbered disc near its point on the curve, clear of the other discs; a dot if it is routine, or has no room.
  placeMark(event) {
    const {ctx, chartArea: {top, bottom}, scales} = this.chart, {lines} = this.data;
    const line = lines.find(({name}) => name === `rank ${event.rank}` || (event.rank && name === "worst rank")) ?? lines[0];
    if (event.step < scales.x.min || event.step > scales.x.max) return;
    const level = line.y[pointAt(line, event.step, 0)] ?? line.y[pointAt(line, event.step, 100)] ?? scales.y.min;
    const x = scales.x.getPixelForValue(event.step), y = scales.y.getPixelForValue(level), pitch = 2 * MARK_RADIUS + 3;
    const spot = (ROUTINE.includes(event.kind) ? [] : [-1, -2, 1, 2, -3, 3]).map(rows => y + rows * pitch).find(each =>
      each > top + MARK_RADIUS && each < bottom - MARK_RADIUS
      && this.marks.every(mark => mark.radius === DOT_RADIUS || Math.hypot(mark.x - x, mark.y - each) >= pitch - 1));
    ctx.strokeStyle = colour(kindColour(event.kind));
    ctx.stroke(new Path2D(`M${x} ${y}V${spot ?? y}`));
    this.marks.push({x, y: spot ?? y, radius: spot === undefined ? DOT_RADIUS : MARK_RADIUS, event});
  }

  position(event) {
    const {left, top} = this.canvas.getBoundingClientRect(), area = this.chart.chartArea;
    const x = event.clientX - left, y = event.clientY - top;
    const mark = this.marks.find(each => Math.hypot(each.x - x, each.y - y) <= each.radius + 2);
    return {x: Math.min(area.right, Math.max(area.left, x)), mark};
  }

  press(event) {
    if (event.button) return;
    this.dragFrom = this.position(event).x;
    this.area.setPointerCapture(event.pointerId);
  }

  move(event) {
    const {x, mark} = this.position(event), {top, bottom} = this.chart.chartArea, from = this.dragFrom ?? x;
    const box = {left: Math.min(x, from), width: Math.max(1, Math.abs(x - from)), top, height: bottom - top};
    for (const [name, pixels] of Object.entries(box)) this.cursor.style[name] = `${pixels}px`;
    this.area.style.cursor = mark ? "pointer" : "";
    const rows = mark ? [`${mark.event.kind}: ${mark.event.headline}`] : this.valuesAt(x);
    this.tooltip.replaceChildren(...rows.map(row => element("div", {}, row)));
    this.cursor.hidden = false;
    this.tooltip.hidden = !rows.length;
    const isRight = x > this.area.clientWidth / 2;
    this.tooltip.style.left = isRight ? "" : `${x + 14}px`;
    this.tooltip.style.right = isRight ? `${this.area.clientWidth - x + 14}px` : "";
  }

  valuesAt(pixel) {
    const scale = this.chart.scales.x, {lines, isStacked, unit} = this.data;
    const x = scale.getValueForPixel(pixel), reach = scale.getValueForPixel(pixel + 2) - x;
    // The layers of a stack are read at one step, which is that of its top.
    const common = isStacked && lines.length ? pointAt({x: lines[0].x, y: this.heights().at(-1)}, x, reach) : null;
    const found = lines.map((line, index) => ({line, index, at: common ?? pointAt(line, x, reach)}))
      .filter(({at}) => at >= 0).map(each => ({...each, size: each.line.y[each.at]}));
    if (!found.length) return [];
    const step = found[0].line.isHeld ? x : found[0].line.x[found[0].at];
    const rung = this.background.rungs?.findLast(([from, to]) => from <= step && step <= to);
    const isValidated = this.background.validations?.includes(Math.round(step) - 1);
    const heading = `${this.axis} ${formatCount(step)}${rung ? `, on ${rung[2]}` : ""}${isValidated ? ", after validation" : ""}`;
    const row = (key, name, size) => [key, element("span", {}, name), element("b", {}, unit === "" ? formatCount(size) : formatSize(size))];
    const shown = isStacked ? found.reverse() : lines.length > PALETTE.length ? found.sort((a, b) => b.size - a.size).slice(0, PALETTE.length) : found;
    const rows = shown.map(({line, index, size}) => row(swatch(this.names[index], "block"), line.name, size));
    return [heading, ...rows, ...(isStacked ? [row(null, "in all", found.reduce((sum, {size}) => sum + size, 0))] : [])];
  }

  release(event) {
    const {x, mark} = this.position(event), from = this.dragFrom;
    this.leave();
    if (from === undefined) return;
    if (Math.abs(x - from) < LEAST_DRAG) return mark && this.page.showEvent(mark.event.number);
    const [first, last] = [Math.min(x, from), Math.max(x, from)].map(each => this.chart.scales.x.getValueForPixel(each));
    this.page.zoomTo(this.axis, {first: Math.floor(first), last: Math.max(Math.ceil(last), Math.floor(first) + 2)});
  }

  leave() {
    this.dragFrom = undefined;
    this.cursor.hidden = this.tooltip.hidden = true;
  }
}

function swatch(name, shape) {
  const made = element("i", {className: shape});
  made.style.color = `var(--${name})`;
  return made;
}

// The steps that the charts span, with room for the start of a forecast.
function rangeOf(charts, events = []) {
  let first = Infinity, last = -Infinity;
  const steps = [...charts.flatMap(chart => chart.lines.map(line => line.x)), events.map(event => event.step)];
  for (const each of steps) for (const x of each) [first, last] = [Math.min(first, x), Math.max(last, x)];
  if (first > last) return [0, 1];
  const foreseen = Math.max(last, ...charts.map(chart => chart.forecast?.x[1] ?? 0));
  return [first, Math.max(first + 1, Math.min(foreseen, last + FORECAST_SHARE * (last - first)) + (last - first) / 80)];
}
