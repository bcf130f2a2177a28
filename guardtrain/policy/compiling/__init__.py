"""The decisions about compilation: which lower rungs to try, and which one to stay on.

Start with trials.py, which runs a trial. It asks search.py what to try next, and measuring.py whether the growth has
ended there. rungs.py keeps this rank's request, knows which rungs are safe, and leaves a rung that fails to compile.
"""
