# So that the examples reach their limit soon. Without it, the real limit is used.
host_limit: 1GiB
