"""Measuring what compiling and compiled code keep, from readings before and after each compilation and each call.

A *call* is one run of a graph that dynamo has built, or of its compiled backward. The Python between two graphs is no
part of it, so a leak in the user's own code is outside, even within a function that ``torch.compile`` has wrapped.

A sound graph allocates too: its outputs, and what it saves for backward. So each reading leaves out the tensors that
have crossed a graph's edge or were saved for backward, for as long as they live. A sound graph then gains nothing.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census import tensors
from guardtrain.patching.patches import Patches

_MOST_READINGS = 600  # of malloc's count, which is slow on a fragmented heap
_BOOKKEEPING_BYTES = 1024  # the most that a tensor or an autograd node takes of the heap, beside its elements


@dataclass
class MeteredStep:
    """What one step has gained within compilations and calls.

    Attributes:
        by_part: The gain in each part. What ran outside every part is under None.
        error: How much of the gain may be torch's bookkeeping, which a call makes and the rest of the step frees.
        has_compiled: Whether dynamo compiled anything.
        has_new_shapes: Whether a graph was called with shapes that the meter had not seen.
    """

    by_part: defaultdict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    error: float = 0.0
    has_compiled: bool = False
    has_new_shapes: bool = False

    @property
    def gain(self) -> float:
        return sum(self.by_part.values())


class _Known(NamedTuple):
    """A storage that the readings leave out, and the step whose call made it, if one did."""

    storage: weakref.ref[torch.UntypedStorage]
    size: int
    made_in: int | None


class CompileMeter:
    """Adds up what compilations and calls gain, between `start` and `close`. It keeps no tensor alive.

    Until `watch_every_call`, it reads only from a compilation to the end of that step. That takes in what a new graph
    costs as it first runs, such as the compiling of its backward.

    Args:
        read: Gives the level of the resource.
        tensors_on_device: Whether the tensors that count in that level are the device's or the host's. It is None if
            no tensor counts.

    Attributes:
        steps: The steps that have been metered whole.
        fault: The error that it met, which it does not raise in the user's step.
    """

    def __init__(self, read: Callable[[], float], *, tensors_on_device: bool | None) -> None:
        self.steps: list[MeteredStep] = []
        self.fault: Exception | None = None
        self._read = read
        self._tensors_on_device = tensors_on_device
        self._step = MeteredStep()
        self._part: str | None = None
        self._known: dict[int, _Known] = {}
        self._shapes: set[int] = set()
        self._patches = Patches()
        self._hooks = Patches()
        self._readings_left = _MOST_READINGS
        self._watches_every_call = False
        self._is_inside = False
        self._before_backward = 0.0

    @property
    def is_spent(self) -> bool:
        """Tell whether it has run out of readings or met a fault, so that no more steps are metered."""
        return self._readings_left < 0 or self.fault is not None

    def start(self) -> None:
        """Begin to look on as dynamo compiles, and as its graphs run."""
        internals.around_graphs(self._patches, compile_frame=self._compile, run_graph=self._run)

    def watch_every_call(self) -> None:
        """Forget the steps so far, and read around every call from now on."""
        self.steps = []
        self._known = {}
        self._readings_left = _MOST_READINGS
        self._watches_every_call = True

    def enter_part(self, name: str, arguments: Any) -> Callable[[Any], None]:
        """Credit what follows to a part, until the result is called. This is a `PartObserver`."""
        self._part = name
        return self._leave_part

    def end_step(self) -> None:
        """Add the step that has ended to `steps`, if it was metered whole."""
        self._hooks.remove()
        if not self.is_spent:
            self.steps.append(self._step)
        self._step = MeteredStep()
        self._part = None
        self._is_inside = False  # a backward pass may have raised

    def still_held_of(self, steps: range) -> float:
        """Return the bytes of the outputs and saved tensors that those steps made, and that are still alive."""
        return sum(known.size for known in self._known.values() if known.made_in in steps and known.storage())

    def close(self) -> None:
        """Take everything off."""
        self._hooks.remove()
        self._patches.remove()

    # What dynamo and autograd call

    def _leave_part(self, result: Any) -> None:
        self._part = None

    def _compile(self, compile_frame: Callable[[], Any]) -> Any:
        self._step.has_compiled = True
        if self._is_inside:
            return compile_frame()
        before = self._level()
        try:
            return self._inside(compile_frame)
        finally:
            self._step.by_part[self._part] += self._level() - before

    def _run(self, graph: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._isolate(self._note_shapes, args)
        is_watched = self._watches_every_call or self._step.has_compiled
        # A call in backward is a recomputation, whose tensors belong to a node that is not in sight.
        if not is_watched or self._is_inside or self.is_spent or internals.in_backward():
            return graph(*args)
        first_node = internals.next_node_number()
        before = self._level(given=args)
        outputs = self._inside(partial(graph, *args))
        self._isolate(self._end_forward, first_node, before, outputs)
        return outputs

    def _note_shapes(self, args: tuple[Any, ...]) -> None:
        shapes = hash(tuple(arg.shape for arg in args if type(arg) is torch.Tensor and not arg.is_nested))
        self._step.has_new_shapes |= shapes not in self._shapes
        self._shapes.add(shapes)

    def _inside(self, call: Callable[[], Any]) -> Any:
        self._is_inside = True
        try:
            return call()
        finally:
            self._is_inside = False

    def _end_forward(self, first_node: int, before: float, outputs: Any) -> None:
        nodes = list(_nodes_since(first_node, internals.tensors_in(outputs)))
        self._step.by_part[self._part] += self._level(made=[outputs, *map(tensors.saved_by, nodes)]) - before
        self._allow_for_bookkeeping(len(nodes))
        for node in filter(internals.is_compiled_backward, nodes):
            self._hooks.on_removal(node.register_prehook(self._begin_backward).remove)
            self._hooks.on_removal(node.register_hook(partial(self._end_backward, self._part)).remove)

    def _begin_backward(self, gradients: Any) -> None:
        self._before_backward = self._level(given=gradients)
        self._is_inside = True

    def _end_backward(self, part: str | None, gradients: Any, _: Any) -> None:
        self._is_inside = False
        self._step.by_part[part] += self._level(made=gradients) - self._before_backward

    # Readings

    def _level(self, *, given: Any = (), made: Any = ()) -> float:
        """Read the level, leaving out the tensors that a call is `given`, or has `made`, from now on."""
        return self._isolate(self._read_less_known, given, made) or 0.0

    def _isolate(self, call: Callable[..., float | None], *args: Any) -> float | None:
        if self.is_spent:
            return None
        try:
            with internals.without_torch_function():
                return call(*args)
        except Exception as error:  # it would be raised in the user's step
            self.fault = error
            return None

    def _read_less_known(self, given: Any, made: Any) -> float:
        self._known = {key: known for key, known in self._known.items() if known.storage() is not None}
        self._learn(given, made_in=None)
        self._learn(made, made_in=len(self.steps))
        self._readings_left -= 1
        return self._read() - sum(known.size for known in self._known.values())

    def _learn(self, values: Any, *, made_in: int | None) -> None:
        for tensor in internals.tensors_in(values):
            if made_in is not None:
                self._allow_for_bookkeeping(1)
            for dense in internals.dense_parts(tensor):
                if tensors.is_on_device(dense) == self._tensors_on_device:
                    storage = dense.untyped_storage()
                    known = _Known(weakref.ref(storage), storage.nbytes(), made_in)
                    self._known.setdefault(internals.storage_id(storage), known)

    def _allow_for_bookkeeping(self, objects: int) -> None:
        if self._tensors_on_device is False:
            self._step.error += objects * _BOOKKEEPING_BYTES


def _nodes_since(first: int, outputs: list[torch.Tensor]) -> Iterator[Any]:
    """Yield the autograd nodes behind the outputs whose number is at least `first`."""
    pending = [output.grad_fn for output in outputs]
    seen: set[int] = set()
    while pending and len(seen) < tensors.MOST_GRAPH_NODES:
        node = pending.pop()
        if node is None:
            continue
        number = internals.node_number(node)
        if number >= first and number not in seen:
            seen.add(number)
            pending.extend(following for following, _ in node.next_functions)
            yield node
