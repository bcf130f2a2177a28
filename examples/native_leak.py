"""A training script whose native code leaks. That memory cannot be moved to disk, so the job has to be restarted.

    guardtrain run --config examples/small_budget.yaml -- python examples/native_leak.py

It ends with the same weights as `python examples/train.py`, which trains the same model.
"""

import ctypes

import lightning.pytorch as L
from train import Autoencoder, train

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p
SCRATCH_BYTES = 4 * 2**20


class WithNativeCode(Autoencoder):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.codes.clear()  # which fixes the leak of train.py
        ctypes.memset(LIBC.malloc(SCRATCH_BYTES), 1, SCRATCH_BYTES)  # the leak: it is never freed


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    train(WithNativeCode(), "runs/native_leak")
