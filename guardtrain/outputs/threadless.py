"""The log with no thread, for a job under ``ulimit -v``: glibc reserves 72 MiB of address space for each."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

import fsspec
from tensorboard.compat.proto import event_pb2

from guardtrain.outputs.event_files import frame_all
from guardtrain.sensors.limits import ADDRESS_SPACE, read_ulimits


def is_address_space_limited() -> bool:
    return ADDRESS_SPACE in read_ulimits()


class InlineWriter:
    """Stands in for `BackgroundWriter`, whose `check` is called once a second."""

    def __init__(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        self._deliver, self._finish = deliver, finish
        self._is_over = False

    def send(self) -> None:
        if not self._is_over:
            self._is_over = True  # and it stays so if this fails, which is then raised only once
            self._deliver()
            self._is_over = False

    check = wake = send

    def close(self) -> None:
        self.send()
        if not self._is_over:
            self._is_over = True
            self._finish()


class EventFile:
    """Stands in for TensorBoard's `EventFileWriter`."""

    def __init__(self, folder: str, suffix: str) -> None:
        name = f"events.out.tfevents.{time.time():010.0f}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._folder, self._path = folder, os.path.join(folder, name + suffix)
        self._events = [event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")]

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any) -> None:
        self._events.append(event)

    def flush(self) -> None:
        events, self._events = self._events, []
        system, inner = fsspec.core.url_to_fs(self._path)
        system.makedirs(os.path.dirname(inner), exist_ok=True)
        with system.open(inner, "ab") as file:
            file.write(frame_all(event.SerializeToString() for event in events))

    close = flush
