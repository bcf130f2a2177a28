// One chart, with its legend, its hover and its zoom. Chart.js draws the axes and the lines.

import { colour, hatching, isHatched, lineColours, swatch } from "./colours.js";
import { element, fill, formatCount } from "./elements.js";
import { drawMarks, drawRungs, drawShading, RUNG_HEIGHT } from "./overdraw.js";
import { readoutRows } from "./readout.js";

const AXIS_WIDTH = 64;
const NEAR_LIMIT = 4; // a limit further above the peak would press the curve flat
const FORECAST_SHARE = 0.25; // of the steps so far, by which the axis is extended
const LEAST_DRAG = 6;
const MIB_A_GIB = 1024;

export class ChartPanel {
  /** `page` has `zoomTo(name, zoom)` and `showEvent(number)`. */
  constructor(page) {
    this.page = page;
    this.spots = [];
    this.title = element("h2");
    this.legend = element("div", { className: "legend" });
    this.canvas = element("canvas", { role: "img" });
    this.cursor = element("div", { className: "cursor", hidden: true });
    this.tooltip = element("div", { className: "tooltip", hidden: true });
    this.area = element("div", { className: "area" }, this.canvas, this.cursor, this.tooltip);
    const header = element("header", {}, this.title, this.legend);
    this.element = element("section", { className: "chart" }, header, this.area);
    this.area.addEventListener("pointerdown", (event) => this.press(event));
    this.area.addEventListener("pointermove", (event) => this.move(event));
    this.area.addEventListener("pointerup", (event) => this.release(event));
    this.area.addEventListener("pointerleave", () => this.leave());
    this.area.addEventListener("pointercancel", () => this.leave());
    this.area.addEventListener("dblclick", () => page.zoomTo(zoomName(this.data), undefined));
  }

  show(data, { background, first, last, showsLimit }) {
    this.data = data;
    this.background = background;
    this.axis = data.axis ?? "step";
    this.colours = lineColours(data.lines);
    this.rungs = data.marks && !data.axis ? (background.rungs ?? []) : [];
    Object.assign(this.element.dataset, { chart: data.key, first, last });
    this.element.classList.toggle("spilled", data.lines[0]?.role === "spilled");
    this.title.textContent = data.title;
    this.canvas.ariaLabel = data.title;

    const points = pointsOf(data);
    const [low, high] = verticalRange(data, points, { first, last, showsLimit });
    this.mibAUnit = !data.isCount && high >= MIB_A_GIB ? MIB_A_GIB : 1;
    const options = this.options(first, last, low / this.mibAUnit, high / this.mibAUnit);
    const overdraw = {
      id: "guardtrain",
      beforeDatasetsDraw: () => this.drawBehind(),
      afterDraw: () => this.drawAbove(),
    };
    this.chart ??= new Chart(this.canvas, { type: "line", options, plugins: [overdraw] });
    this.chart.options = options;
    this.chart.data = { datasets: this.datasets(points) };
    this.chart.update();
    this.showLegend(high);
  }

  remove() {
    this.chart?.destroy();
    this.element.remove();
  }

  options(first, last, low, high) {
    const scale = (min, max, text, ticks) => ({
      type: "linear",
      min,
      max,
      grid: { color: colour("grid") },
      border: { color: colour("grid") },
      ticks: { color: colour("faint"), includeBounds: false, maxRotation: 0, ...ticks },
      title: { display: true, text, color: colour("faint"), padding: 0 },
    });
    const counts = { precision: 0, callback: formatCount };
    const unit = this.mibAUnit === 1 ? "MiB" : "GiB";
    const x = scale(first, last, this.axis, counts);
    const y = scale(low, high, this.data.isCount ? "" : unit, this.mibAUnit === 1 ? counts : {});
    x.afterFit = (fitted) => Object.assign(fitted, { paddingRight: 24 });
    y.afterFit = (fitted) => Object.assign(fitted, { width: AXIS_WIDTH });
    return {
      animation: false,
      locale: "en-US",
      maintainAspectRatio: false,
      events: [],
      plugins: { legend: { display: false }, tooltip: { enabled: false } },
      layout: { autoPadding: false, padding: { top: this.rungs.length ? RUNG_HEIGHT + 4 : 4 } },
      scales: { x, y },
    };
  }

  datasets(points) {
    const { lines, isStacked, forecast } = this.data;
    const inUnits = ({ x, y }) => ({ x, y: y === null ? null : y / this.mibAUnit });
    const drawn = lines.map((line, index) => ({
      data: points[index].map(inUnits),
      borderColor: this.colours[index],
      backgroundColor: isHatched(line) ? hatching(this.colours[index]) : this.colours[index] + (isStacked ? "cc" : ""),
      borderWidth: isStacked ? 0 : ["other", "faint"].includes(line.role) ? 1 : 2,
      borderDash: line.role === "limit" ? [7, 4] : [],
      pointRadius: points[index].length === 1 ? 3 : 0,
      stepped: line.isHeld ? "before" : false,
      fill: (isStacked || isHatched(line)) && (index ? "-1" : "origin"),
    }));
    if (!forecast) return drawn;
    const data = forecast.x.map((x, index) => inUnits({ x, y: forecast.y[index] }));
    return [...drawn, { data, borderColor: this.colours[0], borderWidth: 2, borderDash: [2, 4], pointRadius: 0 }];
  }

  showLegend(high) {
    const { lines, forecast, isStacked, isMain, marks = [] } = this.data;
    const items = [];
    for (const [index, line] of lines.entries()) {
      const value = this.colours[index];
      if (line.role === "limit")
        items.push([line.label + (limitOf(this.data) > high ? ", far above" : ""), value, "dashed"]);
      else if (isHatched(line)) items.push([line.name, value, "hatched"]);
      else if (line.role !== "faint") items.push([line.name, value, isStacked ? "block" : "line"]);
    }
    if (lines.length > items.length) items.push([`${lines.length - items.length} more`, colour("grey"), "line"]);
    if (forecast) items.push(["forecast", this.colours[0], "dotted"]);
    if (marks.some((mark) => mark.kind === "death")) items.push(["died here", colour("red"), "cross"]);
    if (isMain && this.background.validations?.length) items.push(["validation", colour("validation"), "block"]);
    if (isMain && this.background.epochs?.length) items.push(["epochs, shaded in turn", colour("epoch"), "block"]);
    fill(this.legend, items, () =>
      items.map(([text, value, shape]) => element("span", {}, swatch(value, shape), text)),
    );
  }

  // Chart.js draws once while it is being made, before `this.chart` is set.

  drawBehind() {
    if (this.chart) drawShading(this.chart, this.background, { namesRestarts: Boolean(this.data.marks) });
  }

  drawAbove() {
    if (!this.chart) return;
    drawRungs(this.chart, this.rungs);
    this.spots = drawMarks(this.chart, this.data.marks ?? [], this.mibAUnit);
  }

  // The pointer

  position(event) {
    const box = this.canvas.getBoundingClientRect();
    const x = event.clientX - box.left;
    const y = event.clientY - box.top;
    const { left, right } = this.chart.chartArea;
    const spot = this.spots.find((near) => Math.hypot(near.point.x - x, near.y - y) <= near.radius + 2);
    return { x: Math.min(right, Math.max(left, x)), mark: spot?.mark };
  }

  press(event) {
    if (event.button) return;
    this.dragFrom = this.position(event).x;
    this.area.setPointerCapture(event.pointerId);
  }

  move(event) {
    const { x, mark } = this.position(event);
    const { top, bottom } = this.chart.chartArea;
    const from = this.dragFrom ?? x;
    const box = { left: Math.min(x, from), width: Math.max(1, Math.abs(x - from)), top, height: bottom - top };
    for (const [name, pixels] of Object.entries(box)) this.cursor.style[name] = `${pixels}px`;
    this.cursor.hidden = false;
    this.area.style.cursor = mark?.number ? "pointer" : "";

    const scale = this.chart.scales.x;
    const step = scale.getValueForPixel(x);
    const rows = mark ? [mark.text] : readoutRows(this, step, scale.getValueForPixel(x + 2) - step);
    this.tooltip.replaceChildren(...rows.map((row) => element("div", {}, row)));
    this.tooltip.hidden = !rows.length;
    const isRight = x > this.area.clientWidth / 2;
    this.tooltip.style.left = isRight ? "" : `${x + 14}px`;
    this.tooltip.style.right = isRight ? `${this.area.clientWidth - x + 14}px` : "";
  }

  release(event) {
    const { x, mark } = this.position(event);
    const from = this.dragFrom;
    this.leave();
    if (from === undefined) return;
    if (Math.abs(x - from) < LEAST_DRAG) {
      if (mark?.number) this.page.showEvent(mark.number);
      return;
    }
    const scale = this.chart.scales.x;
    const first = Math.floor(scale.getValueForPixel(Math.min(x, from)));
    const last = Math.ceil(scale.getValueForPixel(Math.max(x, from)));
    this.page.zoomTo(zoomName(this.data), { first, last: Math.max(last, first + 2) });
  }

  leave() {
    this.dragFrom = undefined;
    this.cursor.hidden = true;
    this.tooltip.hidden = true;
  }
}

/** Charts that have the same name here zoom together. */
export function zoomName(chart) {
  return chart.isOverlay ? "overlay" : (chart.axis ?? "step");
}

/** Return the steps that the charts span, with room for the start of a forecast. */
export function rangeOf(charts) {
  const pieces = charts.flatMap((chart) => chart.lines.flatMap((line) => line.pieces));
  const marks = charts.flatMap((chart) => chart.marks ?? []);
  const steps = [...pieces.flatMap((piece) => [piece.x[0], piece.x.at(-1)]), ...marks.map((mark) => mark.x)];
  if (!steps.length) return { first: 0, last: 1 };
  const first = steps.reduce((least, step) => Math.min(least, step));
  const last = steps.reduce((most, step) => Math.max(most, step));
  const foreseen = Math.max(last, ...charts.map((chart) => chart.forecast?.x[1] ?? 0));
  const span = last - first;
  return { first, last: Math.max(first + 1, Math.min(foreseen, last + FORECAST_SHARE * span) + span / 80) };
}

/** Return each line's points as they are drawn: a layer's on top of those below, with a null between two attempts. */
function pointsOf({ lines, isStacked }) {
  let below = [];
  return lines.map((line) => {
    const points = line.pieces.flatMap((piece, index) => {
      const own = piece.x.map((x, at) => ({ x, y: piece.y[at] }));
      return index ? [{ x: piece.x[0], y: null }, ...own] : own;
    });
    if (!isStacked) return points;
    below = points.map(({ x, y }, at) => ({ x, y: y === null ? null : y + (below[at]?.y ?? 0) }));
    return below;
  });
}

function limitOf({ lines }) {
  return lines
    .find((line) => line.role === "limit")
    ?.pieces.at(-1)
    .y.at(-1);
}

function verticalRange({ lines, isStacked }, points, { first, last, showsLimit }) {
  let low = isStacked || lines.some(isHatched) ? 0 : Infinity;
  let high = -Infinity;
  const limits = [];
  for (const [index, own] of points.entries()) {
    for (const [at, { x, y }] of own.entries()) {
      const isOutside = (own[at + 1]?.x ?? x) < first || (own[at - 1]?.x ?? x) > last;
      if (y === null || isOutside) continue;
      if (lines[index].role === "limit") {
        limits.push(y);
      } else {
        low = Math.min(low, y);
        high = Math.max(high, y);
      }
    }
  }
  if (low > high) return [0, 1];
  const shownLimits = limits.filter((limit) => showsLimit || limit <= NEAR_LIMIT * high);
  high = shownLimits.reduce((most, limit) => Math.max(most, limit), high);
  const margin = Math.max(0.08 * (high - low), 0.03 * high, 0.5); // so that noise on a flat curve looks flat
  return [Math.max(0, low - margin), high + margin];
}
