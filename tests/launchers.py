"""Starting the ranks of a job in tests/jobs: real gloo processes, on 127.0.0.1."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.processes import run_forked
from tests.training import ROOT

JOBS = ROOT / "tests/jobs"
ENV = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(job, mode, *flags, check=True, port=None):
    env = dict(ENV)
    if port is None and not hasattr(torch.distributed.Store, "list_keys"):
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"], flags = "1", (*flags, "--standalone")
    place = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", "--local-addr=127.0.0.1"]
    # Forked, a rank does not have to import Lightning again.
    launch = ["-m", "torch.distributed.run", "--start-method=fork", "--run-path", "--nproc-per-node=2"]
    return run_forked(*launch, *place, *flags, JOBS / job, mode, env=env, check=check)


def two_nodes(job, mode):
    """A torchrun for each, with one rank."""
    port, flags = free_port(), ("--nnodes=2", "--nproc-per-node=1")
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda node: torchrun(job, mode, *flags, f"--node-rank={node}", port=port), (0, 1)))


def no_launcher(job, mode, *, check=True, env=None):
    """As under srun: rank 0 hosts the store, nothing says how many ranks the node has, and nobody ends the others."""
    shared = {**ENV, "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", **(env or {})}

    def run(rank):
        return run_forked(JOBS / job, mode, env={**shared, "RANK": rank, "LOCAL_RANK": rank}, check=check)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, "01"))


def seen_by(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())
