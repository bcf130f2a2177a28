"""The decisions: observations go in, and actions come out.

Nothing here imports torch, reads a clock, touches a file or has words for the user. So a recorded run can be replayed.

Start with controller.py, which sets the order of the decisions within a step. observations.py has its inputs, and
actions.py and reports.py have its outputs. The decisions themselves are sorted by feature:

- trend/ tells whether a series of numbers is growing, and history.py keeps that series for each resource.
- tracker.py and leaks/ take a growth from its discovery to its verdict.
- compiling/ tries lower rungs, and remedies/ repeats releases and replaces workers.
- checkpoint/ saves a job that is at risk, and stops a job that will not fit.
"""
