"""Finding out who holds the memory that grows, which line made it, and what to do about it.

The controller asks for a diagnosis once it has seen a growth. The diagnosis runs its *probes* over the next steps, and
ends in a list of `Finding`. It runs none of the user's code, and keeps none of the user's objects alive.

Start at `runner`, which lists the probes. There are three ways in: `diagnoser` for the engine, `in_worker` for a
DataLoader worker, and `between_fits` for a sweep.

- `probes` has the probes, which share a `context`.
- `census` counts what the `program` holds, and compares two counts.
- `source` reads the user's code, for the line that fills a holder and for its bound.
- `line_tracing` follows the user's lines for a few steps.
- `compile_meter` reads memory around compilations and compiled calls.
- `advice` puts a finding into words, and says how to add a cause.
"""
