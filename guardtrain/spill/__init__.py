"""Spilling: moving the tensors and arrays that a program keeps into files, which the kernel pages back on a read.

Start at spiller.py. policy/remedies/spilling.py decides when it is called.

1. search.py goes through a holder, and gathering.py groups what it finds into *buffers*. A buffer is one allocation,
   with the objects that point into it.
2. buffers.py proves that nothing else uses a buffer, by counting references (references.py, layout.py).
3. mover.py writes buffers to files (plans.py) in the folder that disk.py has chosen, and maps them (extents.py).
4. switch.py has the objects use the mappings, in one step that no other thread can interrupt (transaction.py).
"""
