# Every option that a config file of 0.1.0 takes.
compile: {backend: aot_eager, dynamic: true}
fallback: [eager]
max_growth: 512MiB
host_limit: 90%
device_limit: 70GB
on_limit: warn
ignore: ["model.replay*"]
dirpath: memory://job/guard
