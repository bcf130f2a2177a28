"""Saving whatever a fit has changed in the running program, and putting it back in place.

The program is a graph. Its *nodes* are the objects that can change, and each has a few *fields*: an instance's
attributes, a list's items, a tensor's bytes. Anything else, such as a number or a tuple, is a value in a field.

1. As training starts, `Baseline` walks the graph. It names each node by its path, and keeps a digest of each field.
2. A save walks it again, and pickles the fields that have changed. A node of the baseline is written as its path.
3. A new process runs the same script up to the same point, so it has nodes with the same paths. It compares its
   baseline with the saved one, and then writes the changed fields into its own nodes.

No object of the script's is replaced unless the fit had replaced it, so every alias still holds.
"""
