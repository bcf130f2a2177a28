"""The thresholds that stand for one idea in several decisions. A threshold with one user lies beside that user.

A *block* is the number of steps over which a rise reliably shows, so a span in blocks suits a leak of any speed.
"""

from guardtrain.common.sizes import MIB

# The spans over which a growth is measured.
RATE_BLOCKS = 9  # a growth's rate is measured over as long as it took to see the rise
RECENT_BLOCKS = 4  # enough for a rate, and short enough to show that a growth has just ended
SHORTEST_RATE_BLOCKS = 3  # a rate needs a first and a last third
LOOK_BLOCKS = 2  # the least time between two exact measurements that shows a gain
LOOK_STEPS = 3  # the least steps between two exact measurements, since one step's gain is uneven

# The start of a run, and how often it is looked at.
WARM_UP_STEPS = 2  # leaps in these steps are no growth, and a limit that is passed in them is too low for any step
FIRST_STEPS = 8  # the job still warms up and compiles, so each of these steps is observed
MOST_CALM_STEPS = 32  # samples are cheap in a batch, and a rise is seen at most this late
GAPS_OF_ROOM = 3  # the room must last for this many gaps between polls: a request holds from the poll after the next

# Margins.
ALLOCATED_SHARE = 1 / 4  # if malloc's count shows less of a growth than this, it is no guide to that growth
EAGER_SWING_SHARE = 0.5  # eager keeps about a third more activations than compiled code, and this has a margin
GAIN_MARGIN = 1.1  # the next steps may gain a little more than the last ones did
SAVE_SLACK_BYTES = 6 * MIB  # what any stop needs: for pickling, for listing the largest holders, and for an uneven heap
