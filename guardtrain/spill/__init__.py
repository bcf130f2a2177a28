"""Spilling: moving the tensors and arrays that a program keeps into files, which the kernel pages back on a read.

Start at spiller.py. It has search.py gather *buffers* from the holders, and mover.py move them. A buffer is one
allocation with all the objects that point into it (buffers.py). It moves only if every reference to those objects is
accounted for, and in one step that no other thread can interrupt (transaction.py). extents.py owns the files, and
disk.py chooses their folder. policy/remedies/spilling.py decides when to spill.
"""
