"""What the decisions are told once, as a run starts."""

from collections.abc import Callable
from dataclasses import dataclass

from guardtrain.policy.observations import Reading

HOST = "host"  # the resource that compiling and saving draw on


@dataclass(frozen=True)
class RungTraits:
    """One rung of the ladder.

    Attributes:
        is_unfused: Whether it keeps every activation, as eager does.
        is_users: Whether it stands for the user's own ``torch.compile``.
        can_drop_cuda_graphs: Whether running it without them is a step of its own, and not just the next rung.
    """

    label: str
    is_eager: bool = False
    is_unfused: bool = False
    is_users: bool = False
    is_dynamic: bool = False
    can_drop_cuda_graphs: bool = False


@dataclass(frozen=True)
class Settings:
    """The run's options, as far as the decisions need them.

    Attributes:
        may_stop: If not, nothing is saved either, and a limit gets a notice.
        lag: The steps between asking the other ranks and having their answer, near a limit.
        saves_anyway: Whether the user saves checkpoints too, which Lightning builds in memory.
        saves_in_validation: Ranks cannot agree on anything there, so of several only the first does, alone.
        tries_smallest_cure: If not, the user has listed the rungs, and the whole model goes down that list.
    """

    rungs: tuple[RungTraits, ...]
    ignore: tuple[str, ...] = ()
    may_stop: bool = True
    lag: int = 0
    saves_anyway: bool = False
    saves_in_validation: bool = True
    tries_smallest_cure: bool = False


@dataclass(frozen=True)
class ResourceRules:
    """How one resource is judged, in its own unit.

    Attributes:
        growth: The rise that counts as growth; `least_growth` near a limit.
        unit: A change that is only noise.
        save_needs: Gives the room that a stop needs, from the reading and the host memory that a save takes.
        limit_bounds_peak: Whether the user's limit applies within a step too.
        sudden_gain: What it may begin to gain on each step, with no sign before.
        is_diagnosed: If not, it is another count of host memory, and only its limit is checked.
    """

    growth: float
    least_growth: float
    unit: float
    save_needs: Callable[[Reading, float], float]
    limit_bounds_peak: bool = False
    is_diagnosed: bool = True
    sudden_gain: float = 0.0
