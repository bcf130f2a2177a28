"""What the guard can do about memory without leaving the process, apart from a change of rung.

A *release* gives memory back. `release.py` applies the one that a finding names, and a new release is a function and
a row in `RELEASES`. `ddp_stand_in.py` lets one rank of several skip a batch. policy/remedies decides when to act.
"""
