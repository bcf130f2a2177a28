"""The private names of torch that guardtrain uses, by topic. guardtrain/patching/table.py lists them all.

Importing this package never fails for a name that torch has moved. A name is either looked up when it is used, or
bound with `lookup.find`, which fails only when it is called. `dataloader` and `ddp` are imported by their own names.
"""

# ruff: noqa: F403
from guardtrain.torch_internals.compiler import *
from guardtrain.torch_internals.compiler_patches import *
from guardtrain.torch_internals.cuda import *
from guardtrain.torch_internals.distributed import *
from guardtrain.torch_internals.execution import *
from guardtrain.torch_internals.memory import *
from guardtrain.torch_internals.workers import *
