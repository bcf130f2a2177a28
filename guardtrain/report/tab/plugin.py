"""The tab's routes in TensorBoard. What serves them is imported only once the tab is opened."""

import os
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from guardtrain.log.format import records
from guardtrain.log.read import old_logs

if TYPE_CHECKING:
    from guardtrain.report.tab.catalogue import Catalogue

_NAMED_PATH = re.compile(r"([^/:][^:]*):(?!//)(.+)")


class MemoryTab(TBPlugin):  # type: ignore[misc]
    """The TensorBoard plugin that serves the page's script, the table of runs, and the view of one run."""

    plugin_name = records.PLUGIN

    def __init__(self, context: Any) -> None:
        self._names_by_path = _logdirs(context)
        self._old_records = old_logs.RecordSearch(self._names_by_path)
        self._catalogue: Catalogue | None = None
        self._lock = threading.Lock()

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Memory")

    def is_active(self) -> bool:
        """Tell whether there is guard data. TensorBoard asks this only if it has seen no start record itself."""
        return self._old_records.has_found()

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/index.js": self._serve_script, "/runs": self._serve_runs, "/run": self._serve_run}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _serve_script(self, request: Request) -> Any:
        from guardtrain.report.tab.page import as_module

        return Respond(request, as_module(), "text/javascript")

    def _serve_runs(self, request: Request) -> Any:
        return self._answer(request, lambda catalogue: catalogue.table())

    def _serve_run(self, request: Request) -> Any:
        first = request.args.get("first", type=float)
        last = request.args.get("last", type=float)
        window = None if first is None or last is None else (first, last)
        rank = request.args.get("rank", type=int)
        return self._answer(request, lambda catalogue: catalogue.view(request.args.get("id"), window, rank))

    def _answer(self, request: Request, ask: Callable[["Catalogue"], dict[str, Any]]) -> Any:
        from guardtrain.report.runs import NoRun
        from guardtrain.report.tab.catalogue import Catalogue

        with self._lock:
            try:
                if self._catalogue is None:
                    self._catalogue = Catalogue(self._names_by_path)
                answer = ask(self._catalogue)
            except (NoRun, OSError) as error:
                answer = {"problem": str(error)}
        return Respond(request, answer, "application/json")


def _logdirs(context: Any) -> dict[str, str]:
    """Return the name, which may be empty, of each path in TensorBoard's ``--logdir`` or ``--logdir_spec``."""
    if context.logdir:
        named = [("", context.logdir)]
    else:
        items = (getattr(context.flags, "logdir_spec", "") or "").split(",")
        named = [_name_and_path(item) for item in items if item]
    return {os.path.expanduser(path): name for name, path in named}


def _name_and_path(item: str) -> tuple[str, str]:
    """Split one item of ``--logdir_spec``."""
    drive, _ = os.path.splitdrive(item)
    match = _NAMED_PATH.fullmatch(item)
    if match and not drive:
        return match[1], match[2]
    return "", item
