"""How the ranks of a job agree to save, to stop or to change rung after the same step.

They use the c10d store that the job has already, and no collective, so a dead rank cannot hang the others.

Start at `polls.py`, which opens with the rules. `voting.py` is what the session talks to, and `store.py` is the
connection. `inbox.py` and `gathering.py` bring data to rank 0, which needs no agreement.
"""
