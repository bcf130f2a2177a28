"""The tab's data, as the page gets it."""

from guardtrain.report.tab.catalogue import Catalogue


def view_of(path, window=None, rank=None):
    return Catalogue({str(path): ""}).view(None, window, rank)


def chart_of(view, key):
    (chart,) = [each for each in view["charts"] if each["key"] == key]
    return chart


def lines_of(view, key):
    """The points of each line in a chart, by name. Over redone steps, they are the later attempt's."""
    chart = chart_of(view, key)
    return {
        line["name"]: {x: y for piece in line["pieces"] for x, y in zip(piece["x"], piece["y"], strict=True)}
        for line in chart["lines"]
    }
