// Building elements. A string is always a text node, so that nothing of a user's becomes markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(child => child !== null && child !== undefined && child !== false));
  return made;
}

// Leaves it alone if nothing has changed, so that a refresh keeps what the reader has selected or opened.
function fill(parent, data, build) {
  const shown = JSON.stringify(data);
  if (parent.shown !== shown) {
    parent.shown = shown;
    parent.replaceChildren(...[build()].flat().filter(Boolean));
  }
}

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

const KIND_COLOURS = {
  leak: "red", stop: "ink", oom: "ink", growth: "orange", release: "green", checkpoint: "green", resume: "green",
  fallback: "purple", restore: "purple", spill: "teal",
};

function kindColour(kind) {
  return Object.hasOwn(KIND_COLOURS, kind) ? KIND_COLOURS[kind] : "faint";
}

function formatCount(count) {
  return Math.round(count).toLocaleString("en-US");
}

function formatSize(mib) {
  return `${mib.toLocaleString("en-US", {maximumFractionDigits: mib < 1 ? 2 : mib < 100 ? 1 : 0})} MiB`;
}
