"""The tab's data, as the page gets it."""

from guardtrain.report.tab.catalogue import Catalogue


def view_of(path, window=None):
    return Catalogue({str(path): ""}).view(None, window)


def lines_of(view, key):
    """The points of each line in a chart, by name, less the gaps between restarts."""
    (chart,) = [each for each in view["charts"] if each["key"] == key]
    pairs = {line["name"]: zip(line["x"], line["y"], strict=True) for line in chart["lines"]}
    return {name: {x: y for x, y in points if y is not None} for name, points in pairs.items()}
