"""The page's one script: as a module for TensorBoard, or within a file that has its data too."""

import base64
import hashlib
import html
import json
import re
import time
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from guardtrain.common.text import terminal_text
from guardtrain.log.read.index import Unreadable
from guardtrain.report.printout import clock_time
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab import view
from guardtrain.report.tab.charts import MOST_RANKS_DRAWN

_MOST_POINTS = 20_000  # a curve needs many, since a file cannot ask for more as the reader zooms
_POINTS_IN_ALL = 200_000  # all runs share these, so that the file of a sweep stays small
_FEWEST_POINTS = 64  # a curve still shows its shape with these
# The page's modules, each after those that it imports. They are joined into one script, which needs neither keyword.
_MODULES = (
    "elements",
    "colours",
    "place",
    "sources",
    "readout",
    "overdraw",
    "chart",
    "cards",
    "table",
    "overlay",
    "page",
)
_MODULE_SYNTAX = re.compile(r"^import [^;]*;$|^export ", re.MULTILINE)


def as_module() -> str:
    """Return the script as the ES module that TensorBoard loads."""
    return f"{_script()}\nexport function render() {{ showPage(tensorBoardSource()); }}\n"


def as_html(summaries: Iterable[RunSummary], count: int, text: str, unread: Iterable[Unreadable] = ()) -> str:
    """Return a page with the script and the data of `count` runs. It shows `text` where no script is run."""
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // count))
    runs = [_with_ranks(summary, points) for summary in summaries]
    runs += map(view.of_unreadable, unread)
    data = json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c")
    script = f'{_script()}\nshowPage(fileSource(JSON.parse(document.getElementById("runs").textContent)));\n'
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<title>guardtrain: {html.escape(runs[0]['cells']['Run'])}</title></head><body>",
        f"<noscript><pre>{html.escape(terminal_text(text))}</pre></noscript>",
        f'<script id="runs" type="application/json">{data}</script>',
        f"<script>{script}</script></body></html>\n",
    ]
    return "\n".join(lines)


def _with_ranks(summary: RunSummary, points: int) -> dict[str, Any]:
    """Return a run's view, with those of its other worst ranks. They share their points and the chart of ranks."""
    points = max(_FEWEST_POINTS, points // min(len(summary.ranks), MOST_RANKS_DRAWN))
    run = view.as_row(summary) | view.of_run(summary, points)
    if summary.decisive.alive is not False:
        run["present"] = f"As of {clock_time(time.time())}, when this file was made: {run['present']}"
    ranks = run["ranks"]
    others = [view.of_rank(summary, rank, ranks, points) for rank in ranks[1:MOST_RANKS_DRAWN]]
    for other in others:
        other["charts"] = [chart for chart in other["charts"] if not chart["key"].endswith(" ranks")]
    return run | {"ranks": ranks[:MOST_RANKS_DRAWN], "otherRanks": others}


def _script() -> str:
    """Join the style, Chart.js and the page's scripts. Chart.js comes from chartkick, which has no dependencies."""
    static = files("guardtrain.report.tab") / "static"
    library = files("chartkick") / "django" / "static" / "chartkick" / "Chart.bundle.js"
    style = f"const STYLE = {json.dumps((static / 'page.css').read_text(encoding='utf-8'))};"
    modules = [(static / f"{name}.js").read_text(encoding="utf-8") for name in _MODULES]
    own = [_MODULE_SYNTAX.sub("", module) for module in modules]
    return "\n".join([style, library.read_text(encoding="utf-8"), *own])
