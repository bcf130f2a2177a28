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
        may_stop: Whether the job may be stopped. If not, nothing is saved either, and a limit gets a notice.
        lag: The steps between asking the other ranks and having their answer, near a limit.
        saves_anyway: Whether the user saves checkpoints too, which Lightning builds in memory.
        saves_in_validation: Whether this rank saves within a validation run. Ranks cannot agree on anything there,
            so only the first rank saves, alone.
        tries_smallest_cure: Whether a trial may move single parts, and take small steps on a rung. If not, the
            user has listed the rungs, and the whole model goes down that list.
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
        growth: The rise that counts as growth.
        least_growth: The rise that counts as growth near a limit.
        unit: A change that is only noise.
        save_needs: A function that gives the room that a stop needs, from the reading and `Saving.needs`.
        limit_bounds_peak: Whether the user's limit applies within a step too.
        sudden_gain: What the resource may begin to gain on each step, with no sign before.
        is_diagnosed: Whether its growth is diagnosed. If not, it is another count of host memory, and only its
            limit is checked.
    """

    growth: float
    least_growth: float
    unit: float
    save_needs: Callable[[Reading, float], float]
    limit_bounds_peak: bool = False
    is_diagnosed: bool = True
    sudden_gain: float = 0.0
