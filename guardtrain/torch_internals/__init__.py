"""The private torch names that guardtrain uses, by topic."""

# ruff: noqa: F403
from guardtrain.torch_internals.autograd import *
from guardtrain.torch_internals.compiler import *
from guardtrain.torch_internals.cuda import *
from guardtrain.torch_internals.dispatch import *
from guardtrain.torch_internals.distributed import *
from guardtrain.torch_internals.modules import *
from guardtrain.torch_internals.tensors import *
from guardtrain.torch_internals.workers import *
