"""Saving whatever a fit has changed in the running program, and putting it back in place.

The program is a graph. Its *nodes* are the objects that can change, and each has a few *fields*: an instance's
attributes, a list's items, a storage's bytes. A field has a *label*, such as ``.weight``, ``[key`` or ``<items>``.
Anything else, such as a number or a tuple, is a value in a field. A *token* is a short digest of one field.

1. As training starts, a `Walk` finds the nodes and names each by its path. A `Baseline` keeps the token of each field.
2. A save walks the graph again, and pickles the fields whose tokens have changed. A node of the baseline is written as
   its path, and a new one in full.
3. A new process runs the same script up to the same point, so it has nodes with the same paths. It compares its tokens
   with the saved ones of the unchanged fields, and then writes the changed fields into its own nodes.

No object of the script's is replaced unless the fit had replaced it, so every alias still holds. What cannot be saved,
or is the leak itself, is *left behind*: it is loaded as a stand-in that ends the job if it is ever used.

Reading and writing the fields of any object, without running its code:
    kinds                        sorts values into scalars, composites, machinery and nodes
    nodes                        reads and writes any node, with the help of the following modules
    containers, tensors, natives have the fields of containers, of tensors and arrays, and of native objects
    buffers                      reads and writes bytes without a copy of all of them
    settings, hidden             cover torch's global settings, and a model's state that is in no attribute
Telling what has changed:
    walk, variables              find the nodes, the user's global variables among them
    tokens, baseline             make the tokens, and compare them
Saving and loading it:
    pickling, reducing           write and read the changes, with objects that pickle alone would refuse
    data_file                    keeps the bytes of tensors and arrays out of the pickle
    leaks, left_behind           choose what is left behind, and refuse any use of it
Going back within one process:
    memento                      takes a sampler, a stream or a validation run back to its start
    frames                       reads and sets the variables of a suspended generator
    load_traces                  undoes what a loader's `load_state_dict` has left in it

Start reading at `baseline`. The state file as a whole is written by `guardtrain.resume.snapshot`.
"""
