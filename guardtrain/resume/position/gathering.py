"""Bringing each rank's position to rank 0, which writes the checkpoint."""

from guardtrain.ranks.gathering import gather
from guardtrain.resume.position.stored import Place, RankPosition, as_plain_data, read_rank


def gather_positions(
    own: RankPosition | None, place: Place | None, step: int, rank: int, world_size: int
) -> list[RankPosition | None]:
    """Return each rank's position, or None where it is not known. Every rank calls it, and only rank 0 hears of others.

    Args:
        step: Says which save this is, on a rank that has no place.
    """
    moment = [step, None] if place is None else [place.steps, place.next]
    own_data = None if own is None else as_plain_data(own)
    gathered = gather("position", moment, own_data, rank, world_size)
    return [read_rank(stored) if stored else None for stored in gathered]
