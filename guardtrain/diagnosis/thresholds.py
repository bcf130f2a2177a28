"""The thresholds that several parts of a diagnosis share. One with a single user lies beside that user."""

STEADY_SHARE = 0.7  # a cache that is filling up has fallen under this, where a leak has not
CENSUS_SAMPLE = 96  # entries; touching more would copy the pages that forked workers share
CENSUS_GRAPH_NODES = 60_000  # about a second of walking autograd graphs
WATCHED_STEPS = 4  # a store on every step is then seen more than once, and a gain can be told from a varying size
MEMRAY_STEPS = 16  # it halves the speed
WORTH_EXPLAINING_SHARE = 0.4  # a smaller rest is within the error of the census's estimates
SIGNIFICANT_SHARE = 1 / 4  # for the child processes, this process, or new address space to be a party to it
MOST_SHARE = 1 / 2  # for one holder, kind of bytes or line to stand for the whole
GRAPH_SHARE = 1 / 3  # of a holder's bytes; graphs are underestimated, so less than half is enough
HOLDER_ERROR_RATIO = 1.5  # a holder that gains more than this times the growth has pages that are never touched
