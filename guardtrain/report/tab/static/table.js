// The table of all runs, with its count of leaks, its filter and its order.

import { element, fill, formatCount } from "./elements.js";

const FIRST_ROWS = 50;
const USUAL_ORDER = "-Verdict"; // the leaks first. A minus means from the highest down
const byName = new Intl.Collator("en-US", { numeric: true }).compare;

export class RunTable {
  /** `page` has `place`, `choose(id)`, `setOverlaid(id, isOn)` and `draw()`. */
  constructor(page) {
    this.page = page;
    this.showsAllRows = false;
    this.count = element("span", { id: "count" });
    this.filter = element("input", { id: "filter", type: "search", placeholder: "Filter", ariaLabel: "Filter runs" });
    this.filter.addEventListener("input", () => this.go({ filter: this.filter.value }, { isMinor: this.isTyping }));
    this.filter.addEventListener("blur", () => {
      this.isTyping = false;
    });
    this.body = element("div", { id: "table" });
    const header = element("header", {}, element("h2", {}, "All runs"), this.count, this.filter);
    this.element = element("section", { id: "all-runs" }, header, this.body);
  }

  /** Go to another place. Back undoes a whole spell of typing, and not one letter. */
  go(changes, options) {
    this.isTyping = "filter" in changes;
    this.page.place.go(changes, options);
    this.page.draw();
  }

  show(rows, chosen) {
    const { filter, sort, slots } = this.page.place;
    if (this.filter.value !== filter) this.filter.value = filter;
    const words = (row) => Object.values(row.cells).join(" ").toLowerCase();
    const matching = rows.filter((row) => words(row).includes(filter.toLowerCase()));
    const order = sort || USUAL_ORDER;
    const shown = sorted(matching, order).slice(0, this.showsAllRows ? undefined : FIRST_ROWS);
    const count = [leakCount(rows), filter && `${formatCount(matching.length)} shown`].filter(Boolean).join("; ");
    fill(this.count, count, () => count);
    const titles = Object.keys(rows[0]?.cells ?? {});
    const shownData = [shown.map(({ id, cells }) => [id, cells]), titles, matching.length, chosen, slots, order];
    fill(this.body, shownData, () => [
      element(
        "table",
        {},
        element("thead", {}, this.headRow(titles, order)),
        element(
          "tbody",
          {},
          shown.map((row) => this.row(row, chosen, slots)),
        ),
      ),
      shown.length < matching.length && this.showAllButton(matching.length),
    ]);
  }

  headRow(titles, order) {
    const cells = titles.map((title) => {
      const ariaSort = { [title]: "ascending", [`-${title}`]: "descending" }[order] ?? "none";
      const isText = ["Run", "State"].includes(title);
      const isNextDown = ariaSort === "none" ? !isText : ariaSort === "ascending";
      const onclick = () => this.go({ sort: isNextDown ? `-${title}` : title });
      return element("th", { ariaSort }, element("button", { onclick }, title));
    });
    return element("tr", {}, element("th", {}, "Overlay"), cells);
  }

  row({ id, cells, tone }, chosen, slots) {
    const { Run: name, ...others } = cells;
    const tick = element("input", {
      type: "checkbox",
      checked: slots.includes(id),
      ariaLabel: `Overlay ${name}`,
      onchange: (event) => this.page.setOverlaid(id, event.target.checked),
    });
    return element(
      "tr",
      { key: id, className: id === chosen ? `${tone} chosen` : tone },
      element("td", {}, tick),
      element("td", {}, element("button", { onclick: () => this.page.choose(id) }, name)),
      Object.entries(others).map(([title, text]) => element("td", { className: title }, text)),
    );
  }

  showAllButton(count) {
    const onclick = () => {
      this.showsAllRows = true;
      this.page.draw();
    };
    return element("button", { onclick }, `Show all ${formatCount(count)}`);
  }
}

export function leakCount(rows) {
  const leaks = rows.filter((row) => row.hasLeak).length;
  if (rows.length < 2) return "";
  return `${formatCount(leaks)} of ${formatCount(rows.length)} runs ${leaks === 1 ? "has" : "have"} a leak`;
}

/** Rows that are equal in that column stay as they came, which is the newest first. */
function sorted(rows, order) {
  const title = order.replace(/^-/, "");
  const direction = title === order ? 1 : -1;
  const compare = (one, other) =>
    title in one.figures ? one.figures[title] - other.figures[title] : byName(one.cells[title], other.cells[title]);
  return rows.toSorted((one, other) => direction * compare(one, other));
}
