"""The threshold that several probes share. Every other one lies beside its user."""

WORTH_EXPLAINING_SHARE = 0.4  # of a gain; a smaller share is within the error of a census's estimates
