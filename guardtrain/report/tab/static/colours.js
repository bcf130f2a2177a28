// The colours of lines, layers and events. A colour depends only on what it stands for, so it is the same everywhere.

import { element } from "./elements.js";

const PALETTE = ["blue", "orange", "green", "purple", "sky", "pink", "brown", "olive"];
const GOLDEN_ANGLE = 137.5; // hues that are this far apart stay distinct for longest
const HOLDER_COLOURS = ["red", "orange", "pink", "brown", "teal", "wine", "gold", "indigo"];
const OTHER_COLOURS = { reserved: "grey", peak: "sand" };
const ROLE_COLOURS = { limit: "red", faint: "grey", spilled: "teal", unknown: "faint" };
const PART_COLOURS = {
  parameters: "blue",
  buffers: "olive",
  gradients: "sky",
  "optimizer state": "green",
  workers: "purple",
  "the rest": "grey",
  "allocator's free space": "sand",
  "outside the allocator": "faint",
};
const KIND_COLOURS = new Map([
  ["leak", "red"],
  ["death", "red"],
  ["stop", "ink"],
  ["oom", "ink"],
  ["growth", "orange"],
  ["release", "green"],
  ["checkpoint", "green"],
  ["resume", "green"],
  ["fallback", "purple"],
  ["restore", "purple"],
  ["spill", "teal"],
]);
const HATCH_PITCH = 8;

/** Return the value that a colour of page.css has in the present theme. */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** Return the colour of a rank, or of a place in the overlay. */
export function numberedColour(number) {
  if (number < PALETTE.length) return colour(PALETTE[number]);
  return `hsl(${Math.round((number * GOLDEN_ANGLE) % 360)} 60% ${number % 2 ? 42 : 58}%)`;
}

export function kindColour(kind) {
  return KIND_COLOURS.get(kind) ?? "faint";
}

export function lineColours(lines) {
  const holders = lines.filter((line) => line.role === "holder");
  return lines.map((line) => {
    if (line.role === "holder") return colour(HOLDER_COLOURS[holders.indexOf(line) % HOLDER_COLOURS.length]);
    if (line.role === "part") return colour(PART_COLOURS[line.name]);
    if (line.role === "other") return colour(OTHER_COLOURS[line.name] ?? "ink");
    return line.role in ROLE_COLOURS ? colour(ROLE_COLOURS[line.role]) : numberedColour(line.slot ?? line.rank ?? 0);
  });
}

/** Solid colour is memory whose owner is known, so what is on disk or not known is hatched. */
export function isHatched(line) {
  return line.role === "spilled" || line.role === "unknown";
}

export function hatching(value) {
  const tile = element("canvas", { width: HATCH_PITCH, height: HATCH_PITCH });
  const context = tile.getContext("2d");
  context.strokeStyle = value;
  context.stroke(new Path2D(`M0 ${HATCH_PITCH}L${HATCH_PITCH} 0`));
  return context.createPattern(tile, "repeat");
}

export function swatch(value, shape) {
  const made = element("i", { className: shape });
  made.style.color = value;
  return made;
}
