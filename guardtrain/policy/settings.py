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
    """

    label: str
    is_eager: bool = False
    is_unfused: bool = False
    is_users: bool = False


@dataclass(frozen=True)
class Settings:
    """The run's options, as far as the decisions need them.

    Attributes:
        may_stop: If not, a limit gets a notice.
        lag: The steps between asking the other ranks and having their answer.
        saves_anyway: Whether the user's own checkpoints need the room that a stop's does.
    """

    rungs: tuple[RungTraits, ...]
    ignore: tuple[str, ...] = ()
    may_stop: bool = True
    lag: int = 0
    saves_anyway: bool = False


@dataclass(frozen=True)
class ResourceRules:
    """How one resource is judged, in its own unit.

    Attributes:
        growth: The rise that counts as growth; `least_growth` near a limit.
        unit: A change that is only noise.
        save_needs: Gives the room that a stop needs, from the reading and the checkpoint's bytes.
        limit_bounds_peak: Whether the user's limit applies within a step too.
    """

    growth: float
    least_growth: float
    unit: float
    save_needs: Callable[[Reading, float], float]
    limit_bounds_peak: bool = False
