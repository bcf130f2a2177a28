// Where the page gets its runs and its theme: from TensorBoard, or from the file that it is in.

function tensorBoardSource() {
  async function get(route, query = {}) {
    const response = await fetch(`${route}?${new URLSearchParams(query)}`);
    if (!response.ok) throw new Error(`TensorBoard answered ${response.status}. Its console says why.`);
    const answer = await response.json();
    if (answer.problem) throw new Error(answer.problem);
    return answer;
  }

  const body = window.parent.document.body;
  return {
    isLive: true,
    isSeen: () => !document.hidden && (!window.frameElement || window.frameElement.offsetParent !== null),
    runs: async () => (await get("runs")).runs,
    run: (id, zoom) => get("run", {...(id && {id}), ...zoom}),
    isDark: () => body.classList.contains("dark-mode"),
    onThemeChange: listener => new MutationObserver(listener).observe(body, {attributeFilter: ["class"]}),
  };
}

function fileSource(runs) {
  const dark = window.matchMedia("(prefers-color-scheme: dark)");
  return {
    isLive: false,
    runs: async () => runs.map(({id, cells, tone}) => ({id, cells, tone})),
    run: async id => runs.find(run => run.id === id) ?? runs[0],
    isDark: () => dark.matches,
    onThemeChange: listener => dark.addEventListener("change", listener),
  };
}
