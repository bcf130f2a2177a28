// The words on one run: how it stands, its verdict, its cards and facts, and its list of events.

import { kindColour } from "./colours.js";
import { element, fill } from "./elements.js";

const OPEN_CARDS = 2;

export class RunText {
  constructor() {
    this.present = element("p", { id: "present" });
    this.verdict = element("h1", { id: "verdict", ariaLive: "polite" });
    this.cards = element("div", { id: "cards" });
    this.facts = element("div", { id: "facts" });
    this.attempts = element("div", { id: "attempts" });
    this.events = element("section", { id: "events" });
    const side = element("div", { className: "side" }, this.facts, this.attempts);
    this.top = [this.present, this.verdict, element("div", { className: "top" }, this.cards, side)];
  }

  /** Show a run's view, or nothing. A view that `isStale` may be out of date, so it has no present. */
  show(view, { isStale }) {
    const { id, cells, tone = "", facts = [], attempts, events = [], diagnoses = [] } = view ?? {};
    const verdict = cells?.Verdict ?? "";
    const present = isStale || !view?.present ? [] : [view.present, view.outlook];
    fill(this.present, present, () => [present[0], present[1] && element("b", { id: "outlook" }, ` ${present[1]}`)]);
    this.verdict.className = tone;
    fill(this.verdict, verdict, () => verdict);
    fill(this.facts, facts, () => rowsElement(facts));
    fill(this.attempts, [id, attempts], () => attempts?.rows.length && attemptsElement(id, attempts));
    const standing = [...events.filter((event) => event.stands), ...diagnoses];
    fill(this.cards, [id, standing], () => standing.map((card, index) => cardElement(id, card, index < OPEN_CARDS)));
    fill(this.events, [id, events], () => events.length && eventElements(id, events));
  }

  showEvent(number) {
    const card = document.getElementById(`event-${number}`);
    card.open = true;
    card.scrollIntoView({ block: "center" });
  }
}

function rowsElement(rows) {
  const cells = rows.map(([name, value, isCode]) => [
    element("dt", {}, name),
    element("dd", {}, isCode ? element("code", {}, value) : value),
  ]);
  return element("dl", {}, cells);
}

function attemptsElement(run, { headline, rows }) {
  return element("details", { key: run }, element("summary", {}, headline), rowsElement(rows));
}

function eventElements(run, events) {
  const cards = events.map((event) => Object.assign(cardElement(run, event, false), { id: `event-${event.number}` }));
  return [element("h2", {}, "Events"), ...cards];
}

function cardElement(run, card, isOpen) {
  const heading = card.kind ? eventHeading(card) : element("b", {}, card.headline);
  const key = `${run} ${card.key}`;
  const made = card.rows.length
    ? element("details", { key, open: isOpen }, element("summary", {}, heading), rowsElement(card.rows))
    : element("div", { key }, heading);
  made.className = "card";
  made.style.setProperty("--kind", `var(--${kindColour(card.kind ?? "growth")})`);
  return made;
}

function eventHeading({ number, kind, place, headline, holder }) {
  return [
    element("span", { className: "number" }, `${number}`),
    element("b", {}, kind),
    ` at ${place}: ${headline} `,
    element("code", { className: "holder" }, holder),
  ];
}
