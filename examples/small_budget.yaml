# So that the example stops soon. Without it, the real limit is used.
host_limit: 1GiB
