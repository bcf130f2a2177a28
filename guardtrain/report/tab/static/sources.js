// Where the page gets its runs, its theme and its address: from TensorBoard, or from the file that it is in.

export function tensorBoardSource() {
  async function get(route, query = {}) {
    const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
    const response = await fetch(`${route}?${new URLSearchParams(given)}`).catch(() => {
      throw new Error("TensorBoard does not answer.");
    });
    if (!response.ok) throw new Error(`TensorBoard answered ${response.status}. Its console says why.`);
    const answer = await response.json();
    if (answer.problem) throw new MissingRun(answer.problem);
    return answer;
  }

  const body = window.parent.document.body;
  return {
    isLive: true,
    host: window.parent,
    isSeen: () => !document.hidden && (!window.frameElement || window.frameElement.offsetParent !== null),
    runs: async () => (await get("runs")).runs,
    run: (id, rank, zoom) => get("run", { id, rank, ...zoom }),
    isDark: () => body.classList.contains("dark-mode"),
    onThemeChange: (listener) => new MutationObserver(listener).observe(body, { attributeFilter: ["class"] }),
  };
}

export function fileSource(runs) {
  async function run(id, rank) {
    const found = id ? runs.find((candidate) => candidate.id === id) : runs[0];
    if (!found) throw new MissingRun("This file does not have that run. Choose another.");
    const other = found.otherRanks?.find((view) => `${view.rank}` === rank);
    if (!other) return found;
    const ofAllRanks = found.charts.filter((chart) => chart.key.endsWith(" ranks"));
    return { ...found, ...other, charts: [...other.charts, ...ofAllRanks] };
  }

  const dark = window.matchMedia("(prefers-color-scheme: dark)");
  return {
    isLive: false,
    host: window,
    isSeen: () => true,
    runs: async () => runs.map(({ id, cells, figures, tone, hasLeak }) => ({ id, cells, figures, tone, hasLeak })),
    run,
    isDark: () => dark.matches,
    onThemeChange: (listener) => dark.addEventListener("change", listener),
  };
}

/** The source has answered that it has no such run, or none at all. */
export class MissingRun extends Error {}
