// What the hover says: the values of a chart's lines at one place on its x-axis. Attempts are never mixed.

import { swatch } from "./colours.js";
import { element, formatCount, formatSize } from "./elements.js";

const MOST_ROWS = 8;

/** Return the rows of the tooltip. Points within `reach` of `x` are under the cursor. */
export function readoutRows({ data, colours, background, axis }, x, reach) {
  const pieces = data.lines.flatMap((line, index) =>
    line.pieces.map((piece) => ({ line, piece, colour: colours[index] })),
  );
  const under = pieces.filter(({ piece }) => piece.x[0] - reach <= x && x <= piece.x.at(-1) + reach);
  const format = data.isCount ? formatCount : formatSize;
  const row = ({ line, colour }, value, name = line.name) => [
    swatch(colour, "block"),
    element("span", {}, name),
    element("b", {}, format(value)),
  ];
  if (data.isOverlay) return overlayRows(under, x, reach, row);

  const hasRestarts = pieces.some(({ piece }) => piece.attempt > 1);
  return [...Map.groupBy(under, ({ piece }) => piece.attempt)].flatMap(([attempt, own]) => {
    const lead = data.isStacked ? { x: own[0].piece.x, y: totalOf(own) } : own[0].piece;
    const point = pointAt(own[0].line, lead, x, reach);
    const title = element("em", {}, heading(axis, point.step, hasRestarts ? attempt : null, attempt, background));
    if (data.isStacked) {
      const layers = own.map((layer) => row(layer, valueAt(layer, point.step))).reverse();
      return [title, ...layers, [element("span", {}, "in all"), element("b", {}, format(point.value))]];
    }
    const readings = own.map((found, index) => ({ found, value: index ? valueAt(found, point.step) : point.value }));
    if (readings.length > MOST_ROWS) readings.sort((one, other) => other.value - one.value);
    return [title, ...readings.slice(0, MOST_ROWS).map(({ found, value }) => row(found, value))];
  });
}

/** Runs may have their peaks at different steps, so each row names its own. */
function overlayRows(under, x, reach, row) {
  return under.map((found) => {
    const { line, piece } = found;
    const { step, value } = pointAt(line, piece, x, reach);
    const attempt = line.pieces.length > 1 ? `, attempt ${piece.attempt}` : "";
    return row(found, value, `${line.name}${attempt}, step ${formatCount(step)}`);
  });
}

function heading(axis, step, shownAttempt, attempt, { rungs = [], validations = [] }) {
  const rung = rungs.findLast((band) => band.attempt === attempt && band.first <= step && step <= band.last);
  const parts = [
    `${axis} ${formatCount(step)}`,
    shownAttempt && `attempt ${shownAttempt}`,
    rung && `on ${rung.label}`,
    validations.includes(step - 1) && "after validation",
  ];
  return parts.filter(Boolean).join(", ");
}

function totalOf(layers) {
  return layers[0].piece.x.map((_, index) => layers.reduce((sum, { piece }) => sum + piece.y[index], 0));
}

/** Of the points under the cursor the highest speaks, so that a peak can be read. Between points, the line does. */
function pointAt(line, piece, x, reach) {
  const near = [...piece.x.keys()].filter((index) => Math.abs(piece.x[index] - x) <= Math.max(reach, 0.5));
  if (!near.length || line.isHeld) {
    const step = Math.round(x);
    return { step, value: valueAt({ line, piece }, step) };
  }
  const distance = (index) => Math.abs(piece.x[index] - x);
  const [best] = near.sort((one, other) => piece.y[other] - piece.y[one] || distance(one) - distance(other));
  return { step: piece.x[best], value: piece.y[best] };
}

/** Return the height at which a line is drawn at a step. */
function valueAt({ line, piece }, step) {
  const before = Math.max(
    0,
    piece.x.findLastIndex((at) => at <= step),
  );
  const after = before + 1;
  if (line.isHeld || after === piece.x.length || step < piece.x[0]) return piece.y[before];
  const share = (step - piece.x[before]) / (piece.x[after] - piece.x[before]);
  return piece.y[before] + share * (piece.y[after] - piece.y[before]);
}
