// The page: it fetches what the reader's place asks for, and has the parts draw it.

import { RunText } from "./cards.js";
import { ChartPanel, rangeOf, zoomName } from "./chart.js";
import { element, fill } from "./elements.js";
import { overlayCharts } from "./overlay.js";
import { Place } from "./place.js";
import { MissingRun } from "./sources.js";
import { leakCount, RunTable } from "./table.js";

const REFRESH_MS = 2000;
const BUSY_SHARE = 0.2; // of its time, that TensorBoard may spend on refreshing this page

class Page {
  constructor(source) {
    this.source = source;
    this.place = new Place(source.host, () => this.goOn());
    this.rows = [];
    this.opened = null; // the latest answer on the chosen run, with what was `asked`
    this.overlaid = new Map(); // the same for each overlaid run, by its id
    this.zooms = {};
    this.panels = new Map();
    this.queue = Promise.resolve();
    this.trouble = null;
    this.answeredAt = null;
    this.text = new RunText();
    this.table = new RunTable(this);
    this.build();
    this.holdStillWhilePressed();
    source.onThemeChange(() => this.draw());
  }

  build() {
    const part = (tag, id, properties = {}) => {
      this[id] = element(tag, { id, ...properties });
      return this[id];
    };
    const bar = element(
      "div",
      { className: "bar" },
      part("select", "choice", { ariaLabel: "Run", onchange: () => this.choose(this.choice.value) }),
      part("select", "rank", { ariaLabel: "Rank", onchange: () => this.chooseRank(this.rank.value) }),
      part("span", "state"),
      part("button", "sweep", { className: "link", onclick: () => this.table.element.scrollIntoView() }),
      element("span", { className: "hint" }, "Drag to zoom."),
      part("button", "unzoom", { textContent: "Show all steps", onclick: () => this.showAllSteps() }),
      element(
        "label",
        {},
        part("input", "toLimit", { type: "checkbox", onchange: () => this.draw() }),
        "Scale to the limit",
      ),
    );
    const problem = part("p", "problem", { role: "alert" });
    const parts = [this.text.top, part("div", "charts"), this.text.events, this.table.element, part("div", "overlay")];
    document.head.append(element("style", {}, STYLE));
    document.body.append(element("main", {}, bar, problem, parts));
  }

  /** Put off drawing while a button is down, since a click is lost if its element moves away meanwhile. */
  holdStillWhilePressed() {
    const press = (event) => {
      this.isPressed = event.button === 0 && !event.target.closest("select"); // whose list swallows the release
    };
    const release = () => {
      this.isPressed = false;
      if (this.isDrawDue) setTimeout(() => this.draw());
    };
    window.addEventListener("pointerdown", press, { capture: true });
    for (const type of ["pointerup", "pointercancel"]) window.addEventListener(type, release, { capture: true });
    window.addEventListener("blur", release);
  }

  // What the reader does

  choose(id) {
    this.place.go({ run: id, rank: "" });
    window.scrollTo(0, 0);
    this.goOn();
  }

  chooseRank(rank) {
    this.place.go({ rank });
    this.goOn();
  }

  setOverlaid(id, isOn) {
    this.place.setOverlaid(id, isOn);
    this.goOn();
  }

  zoomTo(name, zoom) {
    this.zooms[name] = zoom;
    this.goOn();
  }

  showAllSteps() {
    this.zooms = {};
    this.goOn();
  }

  showEvent(number) {
    this.text.showEvent(number);
  }

  /** Show a new place at once, as far as it is known, and then fetch the rest. */
  goOn() {
    if (this.opened && this.opened.asked.id !== this.place.run) {
      this.opened = null;
      this.zooms = { overlay: this.zooms.overlay };
    }
    this.draw();
    return this.load();
  }

  // Fetching

  /** Fetch and draw. There is one request at a time, so that a late answer cannot replace a newer one. */
  load({ withRows = false } = {}) {
    this.queue = this.queue.then(async () => {
      try {
        if (withRows) await this.fetchRows();
        await this.fetchOverlaid();
        await this.fetchOpened();
        this.trouble = null;
        this.answeredAt = new Date();
      } catch (error) {
        this.trouble = error.message;
        if (error instanceof MissingRun) this.opened = null;
      }
      this.draw();
    });
    return this.queue;
  }

  async refresh() {
    const began = performance.now();
    if (this.source.isSeen()) await this.load({ withRows: true });
    const pause = this.hasRefreshed ? Math.max(REFRESH_MS, (performance.now() - began) / BUSY_SHARE) : REFRESH_MS;
    this.hasRefreshed = true; // the first time reads every log, and says nothing of the next
    if (this.source.isLive) setTimeout(() => this.refresh(), pause);
  }

  async fetchRows() {
    this.rows = await this.source.runs().catch((error) => {
      if (error instanceof MissingRun) return [];
      throw error;
    });
    this.hasRows = true;
  }

  async fetchOpened() {
    const asked = { id: this.place.run, rank: this.place.rank, zoom: this.zooms.step };
    const answer = await this.fetchView(asked, this.opened);
    if (asked.id !== this.place.run) return;
    // The address names the run by its own id, or a newer run would take its place.
    if (answer.view.id !== asked.id) this.place.go({ run: answer.view.id }, { isMinor: true });
    this.opened = { ...answer, asked: { ...asked, id: answer.view.id } };
  }

  async fetchOverlaid() {
    const answers = new Map();
    for (const id of this.place.slots.filter(Boolean)) {
      try {
        answers.set(id, await this.fetchView({ id, rank: "", zoom: this.zooms.overlay }, this.overlaid.get(id)));
      } catch (error) {
        if (!(error instanceof MissingRun)) throw error;
      }
    }
    this.overlaid = answers;
  }

  /** Return the answer that is `known`, if the same was asked and the run has not changed; or else a new one. */
  async fetchView(asked, known) {
    const row = this.rows.find(({ id }) => id === asked.id);
    const isSame = known && Object.keys(asked).every((key) => known.asked[key] === asked[key]);
    const isCurrent = row ? row.version === known?.view.version : !this.hasRows;
    if (isSame && isCurrent) return known;
    return { asked, view: await this.source.run(asked.id, asked.rank, asked.zoom) };
  }

  // Drawing

  draw() {
    this.isDrawDue = this.isPressed;
    if (this.isPressed) return;
    document.documentElement.classList.toggle("dark", this.source.isDark());
    const view = this.opened?.view;
    const isStale = Boolean(view && this.trouble);
    const rows = this.hasRows || !view ? this.rows : [view];
    const names = new Map(
      rows.map(({ id, cells }) => [id, cells.Started ? `${cells.Run} (${cells.Started})` : cells.Run]),
    );
    if (view && !names.has(view.id)) names.set(view.id, view.cells.Run);
    const since = isStale ? ` This is how the run stood at ${this.answeredAt?.toLocaleTimeString()}.` : "";
    const problem = this.trouble ? this.trouble + since : "";
    fill(this.problem, problem, () => problem);
    this.drawBar(view, names, isStale);
    this.text.show(view ?? (this.trouble ? null : { cells: { Verdict: "Reading the logs…" } }), { isStale });
    this.table.show(rows, this.place.run);
    this.drawCharts(view, names);
  }

  drawBar(view, names, isStale) {
    const option = ([value, text]) => element("option", { key: value, value }, text);
    const runs = names.has(this.place.run) ? [...names] : [[this.place.run, "Choose a run"], ...names];
    fill(this.choice, runs, () => runs.map(option));
    choose(this.choice, this.place.run);

    const ranks = (view?.ranks ?? []).toSorted((one, other) => one - other).map((rank) => [`${rank}`, `rank ${rank}`]);
    const choices = [["", `worst rank (${view?.ranks?.[0]})`], ...ranks];
    fill(this.rank, choices, () => choices.map(option));
    choose(this.rank, this.opened?.asked.rank === `${view?.rank}` ? `${view.rank}` : "");
    this.rank.hidden = ranks.length < 2;

    const state = view && !isStale ? view.cells.State : "";
    this.state.className = state;
    fill(this.state, state, () => state);
    const count = leakCount(this.rows);
    fill(this.sweep, count, () => count);
    this.sweep.hidden = !count;
    this.unzoom.hidden = !Object.values(this.zooms).some(Boolean);
  }

  drawCharts(view, names) {
    const own = view?.charts ?? [];
    const overlaid = this.place.slots.map((id) => this.overlaid.get(id)?.view);
    const overlays = overlayCharts(overlaid, names);
    const keys = new Set([...own, ...overlays].map((chart) => chart.key));
    for (const [key, panel] of this.panels) {
      if (keys.has(key)) continue;
      panel.remove();
      this.panels.delete(key);
    }
    const byStep = own.filter((chart) => !chart.axis);
    for (const [index, chart] of own.entries()) {
      const range = rangeOf(chart.axis ? [chart] : byStep);
      this.drawChart(this.charts, index, chart, {
        range,
        background: chart.background ?? view.background,
        from: [view],
      });
    }
    for (const [index, chart] of overlays.entries()) {
      this.drawChart(this.overlay, index, chart, { range: rangeOf(overlays), background: {}, from: overlaid });
    }
  }

  /** Show a chart at its index in `parent`. It is drawn anew only if the views that it is `from` have changed. */
  drawChart(parent, index, chart, { range, background, from }) {
    if (!this.panels.has(chart.key)) this.panels.set(chart.key, new ChartPanel(this));
    const panel = this.panels.get(chart.key);
    if (parent.children[index] !== panel.element) parent.insertBefore(panel.element, parent.children[index] ?? null);
    const zoom = this.zooms[zoomName(chart)];
    const showsLimit = this.toLimit.checked;
    const inputs = [zoom, showsLimit, this.source.isDark(), from.length, ...from];
    if (panel.inputs?.every((input, at) => input === inputs[at])) return;
    panel.inputs = inputs;
    panel.show(chart, { ...(zoom ?? range), background, showsLimit });
  }
}

/** Select an option, unless it is selected. Setting the value would disturb a list that is open. */
function choose(select, value) {
  if (select.value !== value) select.value = value;
}

/** The chosen run comes first, since the table has to wait for the curves of all. */
export async function showPage(source) {
  const page = new Page(source);
  await page.goOn();
  await page.refresh();
}
