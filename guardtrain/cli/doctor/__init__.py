"""The command `guardtrain doctor`, which describes an installation, and looks for known faults in it.

Start at `command`. It asks `torch_facts` in a child process, and so works even if torch does not import.
"""
