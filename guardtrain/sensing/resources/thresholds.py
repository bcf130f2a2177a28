"""The thresholds that several kinds of memory share."""

from guardtrain.common.sizes import MIB

GROWTH_BYTES = 64 * MIB  # about twice the noise in a healthy run's RSS
LEAST_GROWTH_BYTES = 4 * MIB  # near a limit the threshold shrinks, but under this it is all noise
UNUSABLE_SHARE = 0.02  # the share of a device or of /dev/shm that is lost to rounding and fragmentation
SUDDEN_GAIN_BYTES = 16 * MIB  # in one step; a leak that starts faster may reach the limit before the ranks poll
