"""What an object holds, by kind."""

from dataclasses import dataclass

from guardtrain.sensing.resources.spec import ResourceSpec


@dataclass(slots=True)
class Amounts:
    """What an object holds. The last three fields are counts, and the others are bytes.

    Attributes:
        shared: The share of the host's bytes that lies in shared memory.
        opaque: The number of objects that may own memory which Python cannot see.
    """

    python: float = 0.0
    host_tensors: float = 0.0
    host_graph: float = 0.0
    device_tensors: float = 0.0
    device_graph: float = 0.0
    shared: float = 0.0
    descriptors: float = 0.0
    threads: float = 0.0
    opaque: float = 0.0

    def add(self, other: "Amounts", times: float = 1.0) -> "Amounts":
        """Add a multiple of `other` in place, and return this object."""
        # Spelled out, since a census does this for every object.
        self.python += other.python * times
        self.host_tensors += other.host_tensors * times
        self.host_graph += other.host_graph * times
        self.device_tensors += other.device_tensors * times
        self.device_graph += other.device_graph * times
        self.shared += other.shared * times
        self.descriptors += other.descriptors * times
        self.threads += other.threads * times
        self.opaque += other.opaque * times
        return self

    def copy(self) -> "Amounts":
        return Amounts().add(self)

    def minus(self, other: "Amounts") -> "Amounts":
        return self.copy().add(other, -1.0)

    @property
    def host(self) -> float:
        return self.python + self.host_tensors + self.host_graph

    @property
    def device(self) -> float:
        return self.device_tensors + self.device_graph

    def of(self, resource: ResourceSpec) -> float:
        """Return the amount of one resource, or 0 if a census cannot see that resource."""
        return float(getattr(self, resource.amount)) if resource.amount else 0.0

    def memory(self, resource: ResourceSpec) -> float:
        """Return all the bytes on the side, host or device, that the resource is on."""
        return self.device if resource.on_device else self.host

    def graph(self, resource: ResourceSpec) -> float:
        """Return the bytes that autograd graphs pin on the resource's side."""
        return self.device_graph if resource.on_device else self.host_graph

    def tensors(self, resource: ResourceSpec) -> float:
        """Return the bytes of tensors on the resource's side."""
        return self.device_tensors if resource.on_device else self.host_tensors
