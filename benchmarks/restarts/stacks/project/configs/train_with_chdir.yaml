defaults:
  - train
  - _self_

# Hydra enters the dated folder, so every path is relative to it.
output_dir: .

hydra:
  job:
    chdir: true
