// The overlay: the main curve of each ticked run's worst rank, in one chart for the host and one for each device.

/** `views` has the view of the run in each slot, or nothing. `names` tells runs of one folder apart. */
export function overlayCharts(views, names) {
  const charts = new Map();
  for (const [slot, view] of views.entries()) {
    for (const { key, lines } of view?.charts?.filter((chart) => chart.isMain) ?? []) {
      const isAmbiguous = views.some((other) => other !== view && other?.cells.Run === view.cells.Run);
      const run = isAmbiguous ? names.get(view.id) : view.cells.Run;
      const name = view.ranks.length > 1 ? `${run}, rank ${view.rank}` : run;
      const title = `${key === "host" ? "Host" : key.toUpperCase()} memory, run against run`;
      if (!charts.has(key)) charts.set(key, { key: `${key} overlay`, title, isOverlay: true, lines: [] });
      charts.get(key).lines.push({ ...lines[0], name, slot });
    }
  }
  return [...charts.values()];
}
