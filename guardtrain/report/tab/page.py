"""The page's one script: as a module for TensorBoard, or within a file that has its data too."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib.resources import files

from guardtrain.common.text import terminal_text
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab import view

_MOST_POINTS = 20_000  # a curve needs many, since a file cannot ask for more as the reader zooms
_POINTS_IN_ALL = 200_000  # all runs share these, so that the file of a sweep stays small
_FEWEST_POINTS = 64  # a curve still shows its shape with these


def as_module() -> str:
    """Return the script as the ES module that TensorBoard loads."""
    return f"{_script()}\nexport function render() {{ showPage(tensorBoardSource()); }}\n"


def as_html(summaries: Iterable[RunSummary], count: int, text: str) -> str:
    """Return a page with the script and the data of `count` runs. It shows `text` where no script is run."""
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // count))
    runs = [view.as_row(summary) | view.of_run(summary, points) for summary in summaries]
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


def _script() -> str:
    """Join the style, Chart.js and the page's scripts. Chart.js comes from chartkick, which has no dependencies."""
    static = files("guardtrain.report.tab") / "static"
    library = files("chartkick") / "django" / "static" / "chartkick" / "Chart.bundle.js"
    style = f"const STYLE = {json.dumps((static / 'page.css').read_text(encoding='utf-8'))};"
    own = [static / name for name in ("elements.js", "chart.js", "sources.js", "page.js")]
    scripts = [path.read_text(encoding="utf-8") for path in (library, *own)]
    return "\n".join([style, *scripts])
