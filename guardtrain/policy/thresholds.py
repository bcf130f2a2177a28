"""Every number that a verdict, a diagnosis or a remedy turns on, with its reason.

A *block* is the number of steps over which a rise reliably shows, so a span in blocks suits a leak of any speed.
"""

from guardtrain.common.sizes import MIB

# Is it still growing? Shares of the rate that was expected; see policy/trend.py.

FLAT_SHARE = 0.15  # a flat curve's noise stays under this, and a leak that fills holes in the heap seldom does
GROWING_SHARE = 1 / 3  # leaves room for a heap that spread while the expected rate was measured
STEADY_SHARE = 0.7  # a cache that is filling up has fallen under this, where a leak has not

# What counts as growth

GROWTH_BYTES = 64 * MIB  # about twice the noise in a healthy run's RSS
LEAST_GROWTH_BYTES = 4 * MIB  # near a limit the threshold shrinks, but under this it is all noise
GROWTH_DESCRIPTORS = 128  # more than the batches that a DataLoader has in flight
LEAST_GROWTH_DESCRIPTORS = 16  # about one batch of many tensors
GROWTH_THREADS = 64  # more than the pools of a healthy job start one by one
GROWTH_SHARE_OF_ROOM = 1 / 4  # leaves three quarters of the room in which to diagnose and act

# The shape of a rise: nine window minima, or four where that has to do (epochs, and near a limit)

RISING_GAPS = 5  # of the eight gaps between nine minima: a majority
RISING_GAP_SHARE = 1 / 32  # of the whole rise; a smaller gap is noise
LARGEST_FALL_SHARE = 1 / 10  # of the whole rise; a deeper fall is a sawtooth
LARGEST_JUMP_SHARE = 0.35  # of the whole rise, so that one or two jumps cannot make it up
SECOND_HALF_SHARE = 0.7  # of the first half's gain; less is a curve that levels off
LAST_THIRD_SHARE = 0.2  # of the whole rise, so that it has not just ended
CLIMB_GAP_SHARE = 1 / 6  # of a climb, which each of its three gaps must have: half of an even part
CLIMB_LAST_GAP_SHARE = 0.6  # of the first gap; less is a climb that levels off
NEW_GROUND_SHARE = 1 / 2  # of a rise must lie above every earlier floor, or it is a sawtooth
SURGE_GAP_RATIOS = (0.7, 1.5)  # two gains in a row this much alike are no warm-up
SWING_KEPT_SHARE = 0.9  # steps differ, so a large swing is forgotten only by degrees

# Following a growth

REVIEWS_A_BLOCK = 2  # more often would see the same windows again
RATE_BLOCKS = 9  # the rate is measured over as long as it took to see the rise
RECENT_BLOCKS = 4  # enough for a rate, and short enough to show that it has just ended
SHORTEST_RATE_BLOCKS = 3  # a rate needs a first and a last third
OUTRUN_RATIO = 1.6  # a rise this much steeper than the known one has a second cause
FLAT_BLOCKS = 6  # a shorter lull is common in a leak that comes in leaps
FLAT_SPAN_FACTOR = 4  # for each earlier withdrawal, so that growth in spells is not withdrawn each time
LOOK_BLOCKS = 2  # the least time between two exact looks that shows a gain
LOOK_STEPS = 3  # and the least in steps, since one step's gain is uneven
ALLOCATED_SHARE = 1 / 4  # if malloc's count shows less of a growth than this, it is no guide to that growth
RECOUNT_SPACING = 1 / 4  # of the steps since the diagnosis, as a census is dear
EPOCH_ENDS_KEPT = 256  # bounds the state; a holder is judged within a few epochs
EPOCH_AGE_RATIO = 1.15  # a holder's age is an estimate, so it has to be clearly older than its epoch
EPOCH_AGE_STEPS = 2  # the same, for epochs of a few steps
KERNEL_CACHE_BLOCKS = 18  # with the nine that showed it, three times as long: a cache of kernels has slowed by then
KERNEL_CACHE_SHAPES = 4  # more batch shapes than this, and a cache of kernels may be filling

# When to diagnose

FREE_DIAGNOSES = 8  # for each resource: a look may fall in a lull, and the rest of a cured growth needs its own
STEPS_A_DIAGNOSIS = 2_000  # earns one more: a second or so of work, against a minute or more of training
URGENT_BLOCKS = 32  # with the limit this near, a diagnosis is worth any budget
REDIAGNOSIS_RATIO = 1.5  # the growth must be this much larger before the same one is looked at again
PAST_BOUND_SHARE = 1 / 4  # of the threshold: this far past its holders' bound, something else grows
LULL_INTERVAL_SHARE = 1 / 5  # of the growth's age, since a buffer that over-allocates grows an eighth at a time
LULL_INTERVAL_FACTOR = 16  # bounds that interval, so that a diagnosis ends

# What a diagnosis may spend

INTERVALS_TO_SEE_GROWTH = 3  # after these the growth has faded, or is in a lull
CENSUS_NODES_A_TIER = 40_000  # so that a huge first root cannot starve the later ones
CENSUS_NODES = 200_000  # a few seconds of naming objects
CENSUS_VISITS = 600_000  # a few seconds of sampling containers
CENSUS_VISITS_A_CONTAINER = 5_000  # then the entries measured so far stand for the rest
CENSUS_VISITS_AN_ENTRY = 20_000  # one entry may lead to the whole program
CENSUS_VISITS_A_CHAIN = 150_000  # half a second; a linked list cannot be sampled
CENSUS_DEPTH = 12  # anything deeper is a linked list, most likely
CENSUS_SAMPLE = 96  # entries; touching more would copy the pages that forked workers share
CENSUS_INNER_SAMPLES = (32, 6)  # entries of a container within an entry, and of one that is itself a sample
CENSUS_NAMED_ENTRIES = 48  # a container up to this long has a path for each entry
CENSUS_NAMED_FAN = 256  # unless it lies within containers that multiply to more than this
CENSUS_NAMED_ATOM_BYTES = 1024  # a smaller string or number is not worth a path
CENSUS_SHARED_REFERENCES = 64  # so many refer to such an object that one more entry does not keep it alive
CENSUS_GRAPH_NODES = 60_000  # about a second of walking autograd graphs
SOURCE_LINES = 50_000  # about a second of parsing
THOROUGH_ENTRIES = 16_000  # a fifth of a second; of 200,000 entries, a few hundred that got heavier show
THOROUGH_ENTRIES_WITH_WORKERS = 500  # each copies about two pages that the workers share
THOROUGH_ENTRIES_IN_A_WORKER = 4_000  # more, since it copies those pages anyway as it reads its dataset
THOROUGH_CONTAINERS = 4  # the longest, which share those entries
THOROUGH_VISITS_AN_ENTRY = 16  # a record of a few fields
THOROUGH_REACH = 64  # times the sample: a longer dict is not gone through, since that touches every entry
UNHELD_SAMPLE = 2_000  # tensors that are weighed, of those that no holder has
LISTED_OBJECTS = 3_000_000  # a list of more would take over 24 MB
WATCHED_STEPS = 4  # a store on every step is then seen more than once, and a gain can be told from a varying size
WATCHED_CALLS = 500_000  # about a third of a second, at a trace function's call for each
WATCHED_LINES = 40_000  # the same, for looks at a holder
WATCHED_MEMBERS = 500_000  # the same, for names in lists of descriptors or threads
WATCHED_POOL_BYTES = 500_000 * MIB  # the same, for address space whose pages are counted
DEVICE_HISTORY_ENTRIES = 10_000  # torch's record of allocations is unbounded otherwise
WORKER_ATTEMPTS = 3  # a worker ends with its epoch
WORKER_INTERVALS = 12  # what a worker's whole diagnosis can take
WORKER_RATE_RATIO = 2  # a worker is asked for less than a step's gain, since a step may be several batches
SHAPES_KEPT = 64  # bounds the state; only whether there are several matters
MEMRAY_STEPS = 16  # it halves the speed
MEMRAY_MOST_STEPS = 200  # for stairs it has to run until the next jump, and this is too far off
FULL_COLLECTION_OBJECTS = 6_000_000  # with more, a full collection would copy too many of the workers' pages

# What a diagnosis may conclude. Shares are of the growth that is to be explained.

WORTH_NAMING_SHARE = 0.05  # a smaller holder is a bystander
WORTH_EXPLAINING_SHARE = 0.4  # a smaller rest is within the error of the census's estimates
SIGNIFICANT_SHARE = 1 / 4  # for the child processes, this process, or new address space to be a party to it
MOST_SHARE = 1 / 2  # for one holder, kind of bytes or line to stand for the whole
GRAPH_SHARE = 1 / 3  # of a holder's bytes; graphs are underestimated, so less than half is enough
GRAPH_ERROR_RATIO = 2  # a graph's weight may be short by this factor
GRAPH_HOLDERS = 3  # only the largest few holders may be credited with a graph that was not weighed in full
HOLDER_ERROR_RATIO = 1.5  # a holder that gains more than this times the growth has pages that are never touched
UNTOUCHED_RATIO = 3  # the same for all that is allocated, with more room, since holes in the heap hide some growth
PYTHON_ARENA_BYTES = MIB  # Python takes memory in these, so any interval may catch one
STAIR_SHARE = 1 / 3  # of the largest rise in a step; a smaller one is no stair
STAIR_STEPS_SHARE = 1 / 4  # of the steps; with more jumps than this, it is a slope
STORM_GRAPHS = 3  # fewer new graphs are the usual late recompiles
TRIMMED_SHARE = 0.4  # of all that has grown: a trim cannot give back the pages that are partly in use
TRIMMED_SHARE_OF_INTERVAL = 0.8  # of the last interval's gain, where the total includes a holder that has filled up
OLD_GARBAGE_SHARE = 1 / 10  # of the young garbage; with less, the cheaper young collection is enough
SIBLING_SHARE = 1 / 10  # of the largest of holders that differ only in an index; a smaller one does not count
SPREAD_SHARE = 1 / 4  # if no entry has this much of a container's gain, the container is the holder
SPREAD_NEW_NAMES = 8  # an object that gains more attributes than this is used as a container
SAMPLING_ERROR_SHARE = 0.05  # of a sampled container's size; a smaller change with no new entry is noise
LARGEST_CHILD_SHARE = 1 / 5  # of its parent, for a child to be listed in its place among the largest holders
LARGEST_HOLDER_SHARE = 1 / 100  # of all that is held; a smaller holder is not listed

# Trying a lower rung

EARLY_LOOK_SHARE = 1 / 4  # of max_growth: seeing a rise takes up to 1.7 times that, and its diagnosis as much again
EARLY_LOOK_STEPS = 8  # between two censuses, as a few steps of so small a rise are uneven
PART_STEPS = 5  # the first gets to know the tensors, and the median of the rest ignores a busy one
PART_READINGS = 600  # of malloc's count, which is slow on a fragmented heap
PART_SHARE = 1 / 8  # of the part that grows most; less is within the error of weighing its tensors
PARTS_ENOUGH_SHARE = 0.85  # once this much is explained, a small gain is a sound part's autograd nodes
PARTS_ERROR_RATIO = 2  # if the parts' gains are further than this from the growth, they do not explain it
PARTS_TRIED_IN_TURN = 6  # each costs a compilation and a measurement
TRIAL_AHEAD_BLOCKS = 18  # a verdict waits for a trial that is due within this span
SETTLING_STEPS = 2  # a new rung compiles, and that takes memory once
SETTLING_RECOMPILES = 4  # so do later ones, for validation or for each size that turns dynamic: the measuring restarts
TRIAL_BLOCKS = 4  # enough for a rate
TRIAL_STEPS = 9  # and the least in steps: three for each third
TRIAL_SAMPLES = 12  # of malloc's count, which is slow on a fragmented heap
TRIAL_WARM_UP_SHARE = 1 / 8  # of a trial is left out of the curve's rate, as the heap settles
TRIAL_GARBAGE_SHARE = 1 / 8  # of the old rate; less garbage is not worth collecting
SAME_RATE_RATIO = 1.25  # a rate unlike the old one may be noise, and is measured for twice as long
HURRIED_TRIAL_LENGTHS = 8  # unless the limit is this near
HELPFUL_RUNG_SHARE = 0.5  # of the growth may go on, for a slower rung to be worth keeping
HELPFUL_RUNG_SHARE_IN_STORM = 0.75  # more, since recompiling costs time too
RUNG_ERROR_SHARE = 0.15  # rungs this close are taken as equal, and the faster is kept
ROOM_TO_COMPILE_BYTES = 512 * MIB  # what a compiler may take on the host
EAGER_SWING_SHARE = 0.5  # eager keeps about a third more activations than compiled code; this has a margin
EAGER_LIMIT_SHARE = 0.06  # and the least room, since a step's swing may not have been seen in full
TIMED_STEPS = 32  # the latest, whose median is the time of a step
IDLE_RUNG_STEPS = 8  # by then a rung that has compiled nothing never will

# Repeating a release

RELEASE_SLACK_BYTES = 16 * MIB  # what may build up between releases: cheap to hold, and worth a collection
RELEASE_SLACK_SHARE = 1 / 2  # of the threshold, so that what builds up is never taken for new growth
RELEASE_REBOUND_STEPS = 4  # a gain of more steps than this, right after a release, is pages that every step needs
RELEASE_WORKED_SHARE = 1 / 5  # of what had built up; a trim gives back only whole pages
RELEASE_FAILURES = 3  # in a row, as one may fall in a busy step
RELEASE_FREE_SECONDS = 5.0  # of CPU time, before releases are spaced out
RELEASE_TIME_SHARE = 0.01  # of the run's time, which releases are then held to
RELEASE_SLACK_FACTOR = 1.1  # widens the slack gently, as each release is timed only once

# Limits. A *unit* is a resource's own noise: a MiB, or half a descriptor.

WARM_UP_STEPS = 2  # the first steps' leaps are no growth, and a limit passed in them is too low for any step
GAIN_MARGIN = 1.1  # the next steps may gain a little more than the last ones did
ROOM_TO_DIAGNOSE_BYTES = 16 * MIB  # a census of a small program takes a third of this
STEPS_TO_DIAGNOSE = 24  # what a diagnosis of a fast leak takes
CALM_MARGIN_UNITS = 32  # nearer than this to a limit, every step gets a look
CALM_THRESHOLD_SHARE = 1 / 16  # of the threshold may be gained before the next look
CALM_SPARE_SHARE = 1 / 4  # of the spare room may be lost before the next look
CHANGED_UNITS = 1 / 4  # a run that sits near its limit pays for a forecast only when its room changes by this
LATEST_TREND_UNITS = 4  # the least climb that may show that a leak has just sped up
SURGE_SHARE_OF_ROOM = 1 / 4  # two gains that take this much of the room leave no time for better evidence
OWN_GROWTH_SHARE = 1 / 8  # of a machine-wide resource's growth or threshold, for this job to be a party to it
SAVE_MARGIN = 1.05  # where a writer has a buffer, that is a little larger than its tensors
SAVE_SLACK_BYTES = 6 * MIB  # for pickling, for listing the largest holders, and for a heap's uneven growth
KERNEL_SHARE = 0.005  # of a scope: the kernel's own part of it moves a little too
UNUSABLE_SHARE = 0.02  # of a device or /dev/shm is lost to rounding and fragmentation
SAVE_DESCRIPTORS = 32  # a batch in flight takes one for each tensor
FRAGMENTED_SHARE = 0.15  # of the device's cache, free but stranded, explains a failed allocation
FRAGMENTED_RETRIES = 5  # a few retries come with any change of shapes
FILLED_SHARE = 1 / 4  # of the room that was left; a smaller growth did not use it up
VALIDATION_LOOKS = 3  # two gains in a row tell growth from a jump
VALIDATION_ROOM_SHARE = 1 / 16  # of the room may be lost in a validation run before the next look
UNEVEN_GAIN_SHARE = 1 / 4  # of two gains in a row, the smaller is at least this much of the larger in a steady rise

# Leaps: stairs, and peaks that are gone by the step's end

LEAPS_TO_RECUR = 3  # two may be a first compilation and a first validation
ALIKE_LEAP_SHARE = 0.6  # a table that doubles is not like its last size, and batches of random lengths are
SLOPE_STEPS = 9  # levels that rise in a row; a shorter rise may be a burst
SMALL_STAIR_SHARE = 1 / 10  # of what has grown: stairs this small are only an uneven slope
LAPSE_FACTOR = 3  # what has stayed away this many times as long as before is not expected again
LEAP_INCREASE_FACTOR = 2.2  # times the last increase: a table that doubles needs 2
STAIR_MARGIN = 1.4  # stairs differ more than a step's peaks do

# Safety checkpoints

SIGN_FACTOR = 4  # times the least growth: a flat run's heap settles by less
LAST_STRETCH_SHARE = 1 / 8  # of what has grown: with less room than this, any surprise ends the job
COPY_MARGIN = 1.25  # joining what was gathered takes as much again, and using the result some more
TRIED_SHARE = 1 / 4  # of what has grown: had an earlier epoch's end joined that much, it would have shown
UNSAVED_SHARE = 1 / 5  # of the steps: the most that a job at risk should lose, for three saves as its run doubles
LAST_STRETCH_UNSAVED_SHARE = 1 / 20  # the same in the last stretch, as far as the time allows
SPARE_LEFT_SHARE = 2 / 3  # of the spare room at the last save, so that saves come closer as the limit does
FORECAST_SAVES = 4  # just before a leap that will not fit; a job that outlives so many is not what it seems
SAVE_TIME_SHARE = 0.04  # of the run's time; a fifth less than the promised 5%, since saves differ
FIRST_SAVE_SECONDS = 0.02  # until one has been timed
FIRST_SAVE_BYTES_A_SECOND = 200 * MIB  # the same: a network's disk
COPIES_TO_GATHER = 3  # of its part of a split optimizer's state, on each rank: on the host, pickled, and as a tensor
LEAST_SAVE_BYTES = MIB  # what streaming a checkpoint takes, with a margin
KEPT_FILE_SHARE = 1 / 16  # of the room, for a file that lies in memory itself: a job may have three at once

# Going on: new workers, a stream that is read forward, and batches that are skipped

RECYCLED_SHARE = 1 / 4  # of what has grown has to be in the workers, or new ones would only put the stop off a little
RECYCLE_ROOM_SHARE = 1 / 5  # of their gain is left as room, since their readings lag and they load ahead
LEAST_WORKER_STEPS = 4  # workers that fill the room faster than this are too large for it from their start
READING_DOUBT_SHARE = 1 / 2  # of the room may go to a buffer that fills slowly, before a stream is taken to leak
READING_MOST_SHARE = 3 / 4  # of the room: with more, each restart would train only a few steps
MOST_SKIPS_IN_A_ROW = 4  # a few oversized batches may come together, as in data that is sorted by length
SKIP_WINDOW_BATCHES = 100  # over which failures are counted
MOST_SKIPS_IN_WINDOW = 20  # with more, the job would train on other data than it was given

# How often ranks meet

SUDDEN_GAIN_BYTES = 16 * MIB  # a step; a leak that is faster from its first step on may come before a meeting
RECENT_JUMP_STEPS = 100  # a jump may be the first of many, but one that has stayed alone this long was not
GAPS_OF_ROOM = 3  # what a rank asks for holds only from the meeting after the next

# From one fit to the next

FITS_KEPT = 16  # bounds the state
FIT_GAIN_SHARE = 1 / 2  # of the threshold, left by one fit, is worth a collection
FIT_HOLDER_SHARE = 1 / 3  # of a fit's gain, for a holder to be blamed: a whole model is hard to weigh

# How often a healthy run is looked at

FIRST_STEPS = 8  # each of these gets a look, as the job warms up and compiles
MOST_CALM_STEPS = 32  # samples are cheap in a batch, and a rise is seen at most this late
MOST_UNREAD_STEPS = 128  # between two full readings, once nothing has reached a new height for that long
MOST_CALM_SECONDS = 2.0  # between two readings of workers and limits, since other jobs take memory by the clock
MOST_STILL_STEPS = 256  # while no level moves, a rise would take thousands of steps to matter
PACE_FIRST_STEP = 3  # the steps before it compile and warm up, so they say little of the pace
CHECKPOINT_ROOM_SHARE = 1 / 8  # of the host's room may be lost before a checkpoint's size is estimated again
