"""Saving and restoring the program's state, so that a restart has the result of an uninterrupted run.

`follower` takes a baseline just before the first epoch, and at each save writes what has changed since. `restorer`
writes that back in a new process, once `same_start` has checked that the script has built the same baseline. `streams`
mends a stream whose replay has drawn other values. All of them walk and write objects with `guardtrain.resume.state`.
"""
