"""Where a fit is in its data and its random streams, and how a resumed fit gets back there.

A loader's iterator cannot be saved, but it can be made again. So a checkpoint has the generators' states from the start
of each loader's current pass, and the number of batches that the pass has given. A resume sets the generators, starts
the pass again, and moves it forward by that number. Start reading at `loader`, which describes this in full.

    loader              follows a loader's passes, and replays the stored one
    driver              makes the loader's real iterators, and starts and stops its workers
    indices             stands between a DataLoader's iterator and its sampler
    workers             passes the generators of workers on to the workers that replace them
    generators          finds, reads and sets the random generators
    digests             tells whether a replayed batch is the one that was first given
    selections          finds the indices and samples that tell one fold from another
    follower            follows all of a fit's loaders, and `replay` takes them back
    gathering           brings each rank's position to rank 0
    stored              defines the position as a checkpoint has it
"""
