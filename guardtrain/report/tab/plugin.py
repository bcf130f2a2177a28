"""The tab's routes in TensorBoard."""

import contextlib
import os
import re
import threading
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from guardtrain.log.format import event_files, records

_SEARCHED_BYTES = 2**20  # a start record comes early, and other people's logs may be huge
_PATIENCE_SECONDS = 1.0
_NAMED_PATH = re.compile(r"([^/:][^:]*):(?!//)(.+)")


def _name_and_path(spec: str) -> tuple[str, str]:
    """One item of ``--logdir_spec``."""
    match = None if os.path.splitdrive(spec)[0] else _NAMED_PATH.fullmatch(spec)
    return (match[1], match[2]) if match else ("", spec)


class MemoryTab(TBPlugin):  # type: ignore[misc]
    plugin_name = records.PLUGIN

    def __init__(self, context: Any) -> None:
        specs = (getattr(context.flags, "logdir_spec", "") or "").split(",")
        named = [("", context.logdir)] if context.logdir else [_name_and_path(each) for each in specs if each]
        self._paths = {os.path.expanduser(path): name for name, path in named}
        self._catalogue: Any = None
        self._lock = threading.Lock()
        self._has_data = False
        self._searched: dict[str, int] = {}
        self._search: threading.Thread | None = None

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Memory")

    def is_active(self) -> bool:
        """Asked only if TensorBoard has seen no start record, which it does not in a log of 0.1.0."""
        if not self._has_data and not (self._search and self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_data, name="guardtrain-tab", daemon=True)
            self._search.start()
            self._search.join(_PATIENCE_SECONDS)  # the whole page waits for this
        return self._has_data

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/index.js": self._serve_script, "/runs": self._serve_runs, "/run": self._serve_run}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _look_for_data(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError, ValueError, ImportError):  # TensorBoard itself tells of a bad logdir
                system, root = event_files.locate(path)
                sizes = event_files.list_event_files(system, root, depth=None)
                self._has_data = self._has_data or any(self._has_record(system, *each) for each in sizes.items())

    def _has_record(self, system: Any, path: str, size: int) -> bool:
        start, stop = self._searched.get(path, 0), min(size, _SEARCHED_BYTES)
        if start >= stop:
            return False
        self._searched[path] = stop
        with contextlib.suppress(OSError), system.open(path, "rb") as file:
            return any(True for _ in event_files.find_tagged(file, records.RECORD_TAG, start, stop))
        return False

    def _serve_script(self, request: Request) -> Any:
        from guardtrain.report.tab.page import as_module

        return Respond(request, as_module(), "text/javascript")

    def _serve_runs(self, request: Request) -> Any:
        return self._answer(request, lambda catalogue: catalogue.table())

    def _serve_run(self, request: Request) -> Any:
        first, last = (request.args.get(name, type=float) for name in ("first", "last"))
        window = None if first is None or last is None else (first, last)
        return self._answer(request, lambda catalogue: catalogue.view(request.args.get("id"), window))

    def _answer(self, request: Request, ask: Any) -> Any:
        from guardtrain.report.runs import NoRun
        from guardtrain.report.tab.catalogue import Catalogue

        with self._lock:
            try:
                self._catalogue = self._catalogue or Catalogue(self._paths)
                answer = ask(self._catalogue)
            except (NoRun, OSError) as error:
                answer = {"problem": str(error)}
        return Respond(request, answer, "application/json")
