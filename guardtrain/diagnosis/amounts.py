"""What an object holds, by kind."""

from dataclasses import dataclass, fields
from typing import Literal

Resource = Literal["host", "device", "shm", "descriptors"]


@dataclass(slots=True)
class Amounts:
    """Bytes, except for the last two, which are counts.

    Attributes:
        shared: The part of the host's bytes that lies in shared memory.
        opaque: Objects that may own memory which Python cannot see.
    """

    python: float = 0.0
    host_tensors: float = 0.0
    host_graph: float = 0.0
    device_tensors: float = 0.0
    device_graph: float = 0.0
    shared: float = 0.0
    descriptors: float = 0.0
    opaque: float = 0.0

    def add(self, other: "Amounts", times: float = 1.0) -> "Amounts":
        for name in _NAMES:
            if value := getattr(other, name):
                setattr(self, name, getattr(self, name) + value * times)
        return self

    def minus(self, other: "Amounts") -> "Amounts":
        return Amounts().add(self).add(other, -1.0)

    def of(self, resource: Resource) -> float:
        if resource == "host":
            return self.python + self.host_tensors + self.host_graph
        if resource == "device":
            return self.device_tensors + self.device_graph
        return self.shared if resource == "shm" else self.descriptors

    def graph(self, resource: Resource) -> float:
        return self.device_graph if resource == "device" else self.host_graph

    def tensors(self, resource: Resource) -> float:
        return self.device_tensors if resource == "device" else self.host_tensors


_NAMES = [field.name for field in fields(Amounts)]
