"""The thresholds that several decisions share. One with a single user lies beside that user.

A *block* is the number of steps over which a rise reliably shows, so a span in blocks suits a leak of any speed.
A *unit* is a resource's own noise: a MiB, or half a descriptor.
"""

from guardtrain.common.sizes import MIB

GROWTH_SHARE_OF_ROOM = 1 / 4  # leaves three quarters of the room in which to diagnose and act
RATE_BLOCKS = 9  # the rate is measured over as long as it took to see the rise
RECENT_BLOCKS = 4  # enough for a rate, and short enough to show that it has just ended
SHORTEST_RATE_BLOCKS = 3  # a rate needs a first and a last third
LOOK_BLOCKS = 2  # the least time between two exact looks that shows a gain
LOOK_STEPS = 3  # and the least in steps, since one step's gain is uneven
ALLOCATED_SHARE = 1 / 4  # if malloc's count shows less of a growth than this, it is no guide to that growth
EAGER_SWING_SHARE = 0.5  # eager keeps about a third more activations than compiled code; this has a margin
RELEASE_WORKED_SHARE = 1 / 5  # of what had built up; a trim gives back only whole pages
WARM_UP_STEPS = 2  # the first steps' leaps are no growth, and a limit passed in them is too low for any step
GAIN_MARGIN = 1.1  # the next steps may gain a little more than the last ones did
CHANGED_UNITS = 1 / 4  # a run that sits near its limit pays for a forecast only when its room changes by this
OWN_GROWTH_SHARE = 1 / 8  # of a machine-wide resource's growth or threshold, for this job to be a party to it
SAVE_SLACK_BYTES = 6 * MIB  # for pickling, for listing the largest holders, and for a heap's uneven growth
UNEVEN_GAIN_SHARE = 1 / 4  # of two gains in a row, the smaller is at least this much of the larger in a steady rise
LEAPS_TO_RECUR = 3  # two may be a first compilation and a first validation
LAPSE_FACTOR = 3  # what has stayed away this many times as long as before is not expected again
COPY_MARGIN = 1.25  # joining what was gathered takes as much again, and using the result some more
GAPS_OF_ROOM = 3  # what a rank asks for holds only from the meeting after the next
FIRST_STEPS = 8  # each of these gets a look, as the job warms up and compiles
MOST_CALM_STEPS = 32  # samples are cheap in a batch, and a rise is seen at most this late
