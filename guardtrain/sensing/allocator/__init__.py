"""What torch's CUDA allocator will make of the room that is left on a card.

The bytes that are not in use overstate that room. The allocator takes *segments* from the driver and splits them into
*blocks*, and it can give a segment back only once all of it is free. So kept blocks of 7.1 MiB leave 5.8 MiB of each
20 MiB segment useless, and one small block that lands in an activation's segment costs a new segment of that size.

No counter tells of that in advance, so the guard rehearses the coming steps on a model of the allocator:

1. `look_ahead.py` decides when. A job whose device memory does not climb is never looked at.
2. `recorder.py` reads torch's history of a few real steps, and `steps.py` makes steps of it that can be repeated.
3. `rehearsal.py` repeats those on `model.py`, from the allocator's present segments, until an allocation fails.

`peaks.py` and `private_pools.py` read two things that torch's counters lose.
"""
