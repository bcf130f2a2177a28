// What is drawn on a chart besides its lines: the shading behind them, and the rungs and the marks above.

import { colour, kindColour, numberedColour } from "./colours.js";

export const RUNG_HEIGHT = 18;
const FONT = "12px sans-serif";
const ROUTINE = ["checkpoint", "resume", "release", "skip"];
const MARK_RADIUS = 9;
const DOT_RADIUS = 3.5;
const CROSS_RADIUS = 6;
const MARK_PITCH = 2 * MARK_RADIUS + 3;
const MARK_ROWS = [-1, -2, 1, 2, -3, 3]; // where a disc may lie, counted downwards from its point
const RESTART_WIDTH = 48; // of that word

export function drawShading({ ctx, chartArea, scales }, background, { namesRestarts }) {
  const { left, right, top, bottom } = chartArea;
  const { epochs = [], validations = [], restarts = [], end } = background;
  const pixel = (step) => Math.min(right, Math.max(left, scales.x.getPixelForValue(step)));
  const shade = (name, from, to, leastWidth) => {
    if (to < scales.x.min || from > scales.x.max) return;
    ctx.fillStyle = colour(name);
    ctx.fillRect(pixel(from), top, Math.max(leastWidth, pixel(to) - pixel(from)), bottom - top);
  };
  ctx.save();
  for (let index = 0; index < epochs.length; index += 2) shade("epoch", epochs[index], epochs[index + 1] ?? end, 0);
  for (const step of validations) shade("validation", step, step + 1, 2);
  for (const step of restarts) shade("faint", step, step, 1);
  Object.assign(ctx, { font: FONT, textAlign: "left", textBaseline: "bottom", fillStyle: colour("faint") });
  let freeFrom = left;
  for (const step of namesRestarts ? restarts : []) {
    const x = scales.x.getPixelForValue(step);
    if (x < freeFrom || x > right - RESTART_WIDTH) continue;
    ctx.fillText("restart", x + 4, bottom - 3);
    freeFrom = x + RESTART_WIDTH;
  }
  ctx.restore();
}

export function drawRungs({ ctx, chartArea, scales }, bands) {
  const labels = [...new Set(bands.map((band) => band.label))];
  const top = chartArea.top - RUNG_HEIGHT - 2;
  ctx.save();
  Object.assign(ctx, { font: FONT, textAlign: "left", textBaseline: "middle" });
  for (const { first, last, label } of bands) {
    const start = Math.max(chartArea.left, scales.x.getPixelForValue(first));
    const width = Math.min(chartArea.right, scales.x.getPixelForValue(last)) - start;
    if (width <= 0) continue;
    Object.assign(ctx, { fillStyle: numberedColour(labels.indexOf(label) + 2), globalAlpha: 1 / 3 });
    ctx.fillRect(start, top, width, RUNG_HEIGHT);
    Object.assign(ctx, { fillStyle: colour("ink"), globalAlpha: 1 });
    if (ctx.measureText(label).width + 10 < width) ctx.fillText(label, start + 5, top + RUNG_HEIGHT / 2 + 1);
  }
  ctx.restore();
}

/** Draw the marks, whose sizes are `mibAUnit` times the chart's. Return where each was put. */
export function drawMarks({ ctx, chartArea, scales }, marks, mibAUnit) {
  const placed = [];
  const inView = marks.filter((mark) => scales.x.min <= mark.x && mark.x <= scales.x.max);
  for (const mark of inView.sort((one, other) => other.stands - one.stands)) {
    const point = { x: scales.x.getPixelForValue(mark.x), y: scales.y.getPixelForValue(mark.y / mibAUnit) };
    placed.push({ mark, point, ...spotFor(mark, point, placed, chartArea) });
  }
  ctx.save();
  Object.assign(ctx, { font: FONT, textAlign: "center", textBaseline: "middle" });
  for (const { mark, point, y } of placed) {
    ctx.strokeStyle = colour(kindColour(mark.kind));
    ctx.stroke(new Path2D(`M${point.x} ${point.y}V${y}`));
  }
  for (const spot of placed) drawMark(ctx, spot);
  ctx.restore();
  return placed;
}

/** An event is a numbered disc near its point, clear of the other discs; or a dot, if it is routine or has no room. */
function spotFor(mark, point, placed, { top, bottom }) {
  if (mark.kind === "death") return { y: point.y, radius: CROSS_RADIUS };
  const discs = placed.filter((other) => other.radius === MARK_RADIUS);
  const isFree = (y) =>
    y > top + MARK_RADIUS &&
    y < bottom - MARK_RADIUS &&
    discs.every((disc) => Math.hypot(disc.point.x - point.x, disc.y - y) >= MARK_PITCH - 1);
  const rows = ROUTINE.includes(mark.kind) ? [] : MARK_ROWS;
  const y = rows.map((row) => point.y + row * MARK_PITCH).find(isFree);
  return y === undefined ? { y: point.y, radius: DOT_RADIUS } : { y, radius: MARK_RADIUS };
}

function drawMark(ctx, { mark, point: { x }, y, radius }) {
  const value = colour(kindColour(mark.kind));
  Object.assign(ctx, { fillStyle: value, strokeStyle: value, lineWidth: 3 });
  if (mark.kind === "death") {
    const side = 2 * radius;
    ctx.stroke(new Path2D(`M${x - radius} ${y - radius}l${side} ${side}m0 ${-side}l${-side} ${side}`));
    return;
  }
  ctx.beginPath();
  ctx.arc(x, y, radius, 0, 2 * Math.PI);
  ctx.fill();
  ctx.fillStyle = colour("paper");
  if (radius === MARK_RADIUS) ctx.fillText(mark.number, x, y + 1, 2 * MARK_RADIUS - 3);
}
