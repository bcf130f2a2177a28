"""The thresholds that several kinds of memory share."""

from guardtrain.common.sizes import MIB

GROWTH_BYTES = 64 * MIB  # about twice the noise in a healthy run's RSS
LEAST_GROWTH_BYTES = 4 * MIB  # near a limit the threshold shrinks, but under this it is all noise
UNUSABLE_SHARE = 0.02  # of a device or /dev/shm is lost to rounding and fragmentation
SUDDEN_GAIN_BYTES = 16 * MIB  # a step; a leak that is faster from its first step on may come before a meeting
