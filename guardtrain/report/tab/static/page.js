// The page: the chosen run's verdict, cards and charts, and the table of all runs.

const REFRESH_MS = 2000;
const BUSY_SHARE = 0.2;  // of its time, that TensorBoard may spend on refreshing this page
const FIRST_ROWS = 50;

function rowsElement(rows) {
  return element("dl", {}, rows.flatMap(([name, value, isCode]) => [
    element("dt", {}, name), element("dd", {}, isCode ? element("code", {}, value) : value),
  ]));
}

function cardElement(card, isOpen) {
  const heading = card.kind
    ? [element("span", {className: "number"}, `${card.number}`), element("b", {}, card.kind), ` at ${card.place}: ${card.headline} `,
      element("code", {className: "holder"}, card.holder)]
    : element("b", {}, card.headline);
  const made = card.rows.length
    ? element("details", {open: isOpen}, element("summary", {}, heading), rowsElement(card.rows))
    : element("div", {}, heading);
  made.className = "card";
  made.style.setProperty("--kind", `var(--${card.kind ? kindColour(card.kind) : "orange"})`);
  return made;
}

class Page {
  constructor(source) {
    Object.assign(this, {source, rows: [], views: new Map(), overlaid: new Set(), zooms: {}, panels: new Map()});
    this.queue = Promise.resolve();
    const part = (tag, name, properties = {}) => this[name] = element(tag, {id: name, ...properties});
    const onchange = () => this.draw();
    document.head.append(element("style", {}, STYLE));
    document.body.append(element("main", {},
      part("p", "problem", {role: "alert"}),
      element("div", {className: "bar"},
        part("select", "choice", {ariaLabel: "Run", onchange: () => this.choose(this.choice.value)}),
        part("span", "state"),
        element("span", {className: "hint"}, "Drag to zoom."),
        part("button", "unzoom", {textContent: "Show all steps", hidden: true, onclick: () => this.zoomTo(null)}),
        element("label", {}, part("input", "toLimit", {type: "checkbox", onchange}), "Scale to the limit"),
      ),
      part("h1", "verdict", {ariaLive: "polite", textContent: "Reading the logs…"}),
      element("div", {className: "top"}, part("div", "cards"),
        element("div", {className: "side"}, part("div", "facts"), part("div", "attempts"))),
      part("div", "charts"),
      part("section", "events"),
      element("section", {},
        element("header", {}, element("h2", {}, "All runs"),
          part("input", "filter", {type: "search", placeholder: "Filter", ariaLabel: "Filter runs", oninput: onchange})),
        part("div", "table"), part("div", "overlay"),
      ),
    ));
    source.onThemeChange(onchange);
  }

  // One request at a time, so that a late answer cannot replace a newer one.
  load(fetchMore = async () => {}) {
    return this.queue = this.queue.then(async () => {
      try {
        await fetchMore();
        await this.fetchViews();
        this.problem.textContent = "";
      } catch (error) {
        this.problem.textContent = error instanceof TypeError ? "TensorBoard does not answer." : error.message;
        if (!this.chosen) this.verdict.textContent = "";
      }
      this.draw();
    });
  }

  async refresh() {
    const began = performance.now();
    if (!this.source.isLive || this.source.isSeen()) await this.load(async () => { this.rows = await this.source.runs(); });
    const pause = Math.max(REFRESH_MS, (performance.now() - began) / BUSY_SHARE);
    if (this.source.isLive) setTimeout(() => this.refresh(), this.hasRefreshed ? pause : REFRESH_MS);
    this.hasRefreshed = true;
  }

  async fetchViews() {
    const versions = new Map(this.rows.map(row => [row.id, row.version])), zoom = this.zooms.step;
    if (this.rows.length) {
      for (const id of this.overlaid) if (!versions.has(id)) this.overlaid.delete(id);
      if (!versions.has(this.chosen)) this.chosen = this.rows[0].id;
    }
    const wanted = new Set([this.chosen, ...this.overlaid]);
    for (const id of this.views.keys()) if (!wanted.has(id)) this.views.delete(id);
    for (const id of wanted) {
      const known = this.views.get(id);
      if (known && known.zoom === zoom && known.version === (versions.get(id) ?? known.version)) continue;
      const view = await this.source.run(id, zoom);
      this.views.set(view.id, {...view, zoom});
      this.chosen ??= view.id;
    }
  }

  choose(id) {
    Object.assign(this, {chosen: id, zooms: {}});
    this.load().then(() => window.scrollTo(0, 0));
  }

  setOverlaid(id, isOn) {
    this.overlaid[isOn ? "add" : "delete"](id);
    this.load();
  }

  // With no axis, every zoom is undone.
  zoomTo(axis, zoom) {
    this.zooms = axis ? {...this.zooms, [axis]: zoom ?? undefined} : {};
    this.draw();
    this.load();
  }

  showEvent(number) {
    const card = document.getElementById(`event-${number}`);
    card.open = true;
    card.scrollIntoView({block: "center"});
  }

  draw() {
    document.documentElement.classList.toggle("dark", this.source.isDark());
    const view = this.views.get(this.chosen);
    if (!view) return;
    const rows = this.rows.length ? this.rows : [view];
    const names = new Map(rows.map(({id, cells}) => [id, `${cells.Run} (${cells.Started})`]));
    fill(this.choice, [...names], () => [...names].map(([value, name]) => element("option", {value}, name)));
    this.choice.value = view.id;
    this.state.textContent = this.state.className = view.cells.State;
    this.unzoom.hidden = !Object.values(this.zooms).some(Boolean);
    this.verdict.className = view.tone;
    fill(this.verdict, view.cells.Verdict, () => view.cells.Verdict);
    fill(this.facts, view.facts, () => rowsElement(view.facts));
    fill(this.attempts, view.attempts, () => view.attempts.rows.length > 0
      && element("details", {}, element("summary", {}, view.attempts.headline), rowsElement(view.attempts.rows)));
    const cards = [...view.events.filter(event => event.stands), ...view.diagnoses];
    fill(this.cards, cards, () => cards.map((card, at) => cardElement(card, at < 2)));
    fill(this.events, view.events, () => view.events.length ? [
      element("h2", {}, "Events"),
      ...view.events.map(event => Object.assign(cardElement(event, false), {id: `event-${event.number}`})),
    ] : []);
    this.drawTable(rows);
    const own = view.charts.map(data => [this.charts, data, view]);
    this.drawCharts([...own, ...this.overlays(names).map(data => [this.overlay, data, null])]);
  }

  // Each overlaid run's main curve, in one chart for the host and one for each kind of device.
  overlays(names) {
    const charts = new Map(), views = [...this.overlaid].flatMap(id => this.views.get(id) ?? []);
    for (const {id, cells, charts: own} of views) {
      const name = views.filter(each => each.cells.Run === cells.Run).length > 1 ? names.get(id) : cells.Run;
      for (const {key, title, lines} of own.filter(chart => chart.key === chart.marks)) {
        const [worstRank] = own.find(chart => chart.key === `${key} ranks`)?.lines ?? [];
        if (!charts.has(key)) charts.set(key, {key: `${key} overlay`, title: `${title}, run against run`, lines: []});
        charts.get(key).lines.push({...(worstRank ?? lines[0]), name: worstRank ? `${name}, ${worstRank.name}` : name});
      }
    }
    return [...charts.values()];
  }

  drawCharts(wanted) {
    const keys = new Set(wanted.map(([, data]) => data.key));
    for (const [key, panel] of this.panels) if (!keys.has(key) && this.panels.delete(key)) panel.remove();
    const last = new Map();
    for (const [parent, data, view] of wanted) {
      if (!this.panels.has(data.key)) this.panels.set(data.key, new ChartPanel(this));
      const panel = this.panels.get(data.key), axis = data.axis ?? "step";
      const next = last.has(parent) ? last.get(parent).nextSibling : parent.firstChild;
      if (next !== panel.element) parent.insertBefore(panel.element, next);
      last.set(parent, panel.element);
      const zoom = this.zooms[axis], showsLimit = this.toLimit.checked;
      const shown = [view ? data : JSON.stringify(data), zoom, showsLimit, this.source.isDark()];
      if (panel.shown?.every((each, at) => each === shown[at])) continue;
      panel.shown = shown;
      const isOwn = view && !data.axis, events = isOwn ? view.events.filter(event => event.chart) : [];
      const range = rangeOf(isOwn ? view.charts.filter(chart => !chart.axis) : [data], events);
      panel.show(data, {background: data.background ?? view?.background ?? {}, events, range, zoom, showsLimit});
    }
  }

  drawTable(rows) {
    const text = this.filter.value.toLowerCase();
    const matching = rows.filter(row => Object.values(row.cells).join(" ").toLowerCase().includes(text));
    const shown = this.showsAllRows ? matching : matching.slice(0, FIRST_ROWS), titles = Object.keys(rows[0].cells);
    const rowElement = ({id, cells, tone}) => element("tr", {className: `${tone} ${id === this.chosen ? "chosen" : ""}`},
      element("td", {}, element("input", {
        type: "checkbox", checked: this.overlaid.has(id), ariaLabel: `Overlay ${cells.Run}`,
        onchange: event => this.setOverlaid(id, event.target.checked),
      })),
      element("td", {}, element("button", {onclick: () => this.choose(id)}, cells.Run)),
      titles.slice(1).map(title => element("td", {className: title}, cells[title])),
    );
    const showAll = () => { this.showsAllRows = true; this.draw(); };
    fill(this.table, [shown.map(({id, cells}) => [id, cells]), matching.length, this.chosen], () => [
      element("table", {},
        element("thead", {}, element("tr", {}, ["Overlay", ...titles].map(title => element("th", {}, title)))),
        element("tbody", {}, shown.map(rowElement)),
      ),
      shown.length < matching.length && element("button", {onclick: showAll}, `Show all ${formatCount(matching.length)}`),
    ]);
  }
}

// The newest run comes first, since the table has to wait for the curves of all.
async function showPage(source) {
  const page = new Page(source);
  page.draw();
  await page.load();
  await page.refresh();
}
