"""Compiling a model, and moving it to a safer way of running while the job trains.

A *rung* is one way to run the model, such as inductor, aot_eager or eager. `rungs.py` reads the user's options into a
*ladder* of them. A *part* is a submodule that is compiled by itself, so that it can step down alone.

Start at `fallback.py`, which the session talks to. It drives the `Ladder`, which puts the rungs on the parts: through
`compiled_model.py` if the guard compiles, and through `user_compiled.py` if the user has. policy/compiling decides
which rung is wanted.
"""
