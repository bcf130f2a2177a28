"""Post the guard's alarms to a webhook. Copy this file next to your script, and edit it.

Example::

    guard = MemoryGuard(on_event=WebhookAlert(os.environ["ALERT_URL"]))
"""

import dataclasses
import html
import http.client
import json
import logging
import urllib.request
from collections.abc import Sequence

from guardtrain import Event

logger = logging.getLogger(__name__)


class WebhookAlert:
    """Posts JSON with `text`, for a chat, and `event`, for a program.

    Args:
        kinds: The kinds of event to post.
        timeout_seconds: Training waits for the post, so keep this short.
    """

    def __init__(
        self, url: str, kinds: Sequence[str] = ("leak", "fallback", "stop", "oom"), timeout_seconds: float = 5.0
    ) -> None:
        if not url.startswith(("https://", "http://")):
            raise ValueError("The webhook's url must start with https:// or http://.")
        self.url, self.kinds, self.timeout_seconds = url, kinds, timeout_seconds

    def __call__(self, event: Event) -> None:
        if event.kind not in self.kinds or (event.kind == "stop" and event.rank != 0):  # every rank gets the stop
            return
        # A chat would take <...> for a link or a mention, and *...* outside a code block for bold.
        message = html.escape(event.message, quote=False).replace("```", "'''")
        text = f"guardtrain: {event.kind} at step {event.step:,} on rank {event.rank}\n```\n{message}\n```"
        body = json.dumps({"text": text, "event": dataclasses.asdict(event)}).encode()
        try:
            request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=self.timeout_seconds).close()
        except (OSError, http.client.HTTPException) as error:
            # The guard turns off a handler that raises. The URL is a secret, so the error's own text is left out.
            logger.warning("The %s alert was not posted: %s", event.kind, getattr(error, "code", type(error).__name__))
