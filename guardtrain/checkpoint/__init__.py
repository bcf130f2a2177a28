"""Writing, finding, checking and pruning checkpoints.

The way of one safety checkpoint:

1. policy/checkpoint decides that one is due, knowing what a save takes from `cost.py`.
2. `coordinator.py` turns that into this rank's vote. At the agreed step, it checks that every rank can save.
3. `store.py` names the file and marks it as unfinished (`files.py`).
4. The integration's `CheckpointWriter` (`backend.py`) writes it, with next to no memory (`streaming.py`), while
   `collective.py` sees that a rank that fails leaves no other waiting. It includes the guard's own state (`state.py`).
5. `store.py` takes the mark off and prunes older checkpoints, and `coordinator.py` records the event.

To resume, start at `find.py`. It knows the layouts (`formats.py`), reads files without running them (`archive.py`), and
passes over damaged ones (`seal.py`).
"""
