// Building and updating elements. A string is always a text node, so that nothing of a user's becomes markup.

const LIVE_PROPERTIES = ["checked", "onclick", "onchange"]; // these have no attribute that follows them
const shownData = new WeakMap();

/** Make an element. Its `key` tells `fill` which element of the page it stands for. */
export function element(tag, { key, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  if (key !== undefined) made.dataset.key = key;
  made.append(...children.flat(2).filter(Boolean));
  return made;
}

/**
 * Give `parent` the children that `build` makes of `data`, if that has changed.
 * Elements that are there already are kept, so a refresh leaves the focus, a selection and an open card as they are.
 */
export function fill(parent, data, build) {
  const text = JSON.stringify(data ?? null);
  if (shownData.get(parent) === text) return;
  shownData.set(parent, text);
  updateChildren(parent, element("div", {}, [build()]));
}

function updateChildren(parent, model) {
  const old = byIdentity(parent);
  const wanted = [...byIdentity(model)].map(([identity, node]) =>
    old.has(identity) ? update(old.get(identity), node) : node,
  );
  const staying = new Set(wanted);
  for (const node of old.values()) {
    if (!staying.has(node)) node.remove();
  }
  // An element that is moved loses the focus, so the others are put around the one that has it.
  let next = null;
  for (const node of wanted.reverse()) {
    const isInPlace = node.parentNode === parent && node.nextSibling === next;
    const hasFocus = node.parentNode === parent && node.contains(document.activeElement);
    if (!isInPlace && !hasFocus) parent.insertBefore(node, next);
    next = node;
  }
}

function byIdentity(parent) {
  const nodes = new Map();
  for (const [index, node] of [...parent.childNodes].entries()) {
    const identity = `${node.nodeName} ${node.dataset?.key ?? index}`;
    nodes.set(nodes.has(identity) ? `${identity} ${index}` : identity, node);
  }
  return nodes;
}

function update(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const name of LIVE_PROPERTIES) node[name] = model[name];
  updateChildren(node, model);
  return node;
}

export function formatCount(count) {
  return Math.round(count).toLocaleString("en-US");
}

/** Write a size as the report does. */
export function formatSize(mib) {
  const digits = (most, least = 0) => ({ maximumFractionDigits: most, minimumFractionDigits: least });
  if (mib >= 1024) return `${(mib / 1024).toLocaleString("en-US", digits(2))} GiB`;
  return `${mib.toLocaleString("en-US", mib >= 10 || mib === 0 ? digits(0) : digits(2, 2))} MiB`;
}
