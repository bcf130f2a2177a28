"""Choosing which interrupted fit a starting fit resumes, and from which checkpoint.

Start at `chooser`. `collector` and `flatten` describe how this fit starts, `matching` compares that with the job's
records, and `given` describes the checkpoint that the script has passed. Rank 0 chooses, and `agreement` tells the
other ranks.
"""
