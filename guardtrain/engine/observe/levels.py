"""The observer's latest readings, as the log and the other ranks are given them."""

import math
from collections.abc import Callable

from guardtrain.common.sizes import MIB
from guardtrain.engine.observe.observer import Observer
from guardtrain.log.format.curves import main_tag, size_tag
from guardtrain.policy.settings import HOST


def limits_mib(observer: Observer) -> tuple[int, int]:
    """Of `levels_mib`; 0 where there is none."""
    sensor, memory = observer.device, observer.device_memory
    limits = (observer.readers[HOST].limit, memory.limit - sensor.other if sensor and memory else math.inf)
    host, device = (round(each / MIB) if math.isfinite(each) else 0 for each in limits)
    return host, device


def main_curves(observer: Observer) -> dict[str, float]:
    """Those that have a point for every step, as of the last reading."""
    curves = {main_tag("host"): observer.host.used / MIB} if observer.host else {}
    if observer.device is not None:
        curves[main_tag(observer.device.device.type)] = observer.device.allocated / MIB
    return curves


def slow_curves(observer: Observer) -> dict[str, float]:
    sizes: dict[str, float] = {}
    if host := observer.host:
        sizes = {"memory/host/rss_mib": host.rss / MIB, "memory/host/workers_mib": host.workers / MIB}
        if math.isfinite(limit := observer.readers[HOST].limit):
            sizes["memory/host/limit_mib"] = limit / MIB
    if (device := observer.device) and (memory := observer.device_memory):
        named = {"reserved": device.reserved, "peak": device.peak, "other": device.other, "limit": memory.limit}
        kind = device.device.type
        sizes |= {size_tag(kind, name): size / MIB for name, size in named.items() if math.isfinite(size)}
    return sizes


def interim_reader(observer: Observer) -> Callable[[], float | None]:
    """Of `used` in MiB, for the log's thread. It refers to the sensor alone, and so keeps no model alive."""
    host = observer.host
    return lambda: used / MIB if host and (used := host.used_now()) else None
