"""Where a fit is in its data and its random streams, and getting back there."""
