"""The private Lightning names that moving a logger to another run uses."""

import os
from typing import Any, TypedDict

from guardtrain.common.file_tree import absolute

# Loggers that write to a folder


class Address(TypedDict):
    """What a logger makes its `log_dir` of. The version is None until the logger has picked one."""

    root: str
    name: str
    version: int | str | None


def address_of(logger: Any) -> Address:
    """Read a logger's address without making it pick a version."""
    root = os.path.expanduser(os.path.expandvars(logger._root_dir))
    version = logger._version
    if not isinstance(version, int | str | None):
        version = f"version_{version}"
    return Address(root=absolute(root), name=str(logger._name), version=version)


def set_address(logger: Any, address: Address) -> None:
    """Have the logger make its `log_dir` of another address."""
    if address["root"] != address_of(logger)["root"]:
        logger._root_dir = address["root"]
        logger._save_dir = address["root"]
    logger._name = address["name"]
    logger._version = address["version"]


def experiment_of(logger: Any) -> Any:
    """Return the logger's writer or its W&B run, or None if it has not made one."""
    return logger._experiment


def move_csv_writer(csv_writer: Any, path: str, columns: list[str]) -> None:
    """Have a CSVLogger's writer add its rows to an existing file, and forget those that it has not written."""
    csv_writer.log_dir = os.path.dirname(path)
    csv_writer.metrics_file_path = path
    csv_writer.metrics_keys = columns
    csv_writer.metrics = []


def move_summary_writer(summary_writer: Any, folder: str, suffix: str) -> None:
    """Have a SummaryWriter open a new file when it is next used. The script may hold it, so it is not replaced."""
    summary_writer.close()
    summary_writer.log_dir = folder
    summary_writer.filename_suffix = summary_writer.filename_suffix.replace(suffix, "") + suffix


# W&B and MLflow


def reopen_wandb(wandb_logger: Any, settings: dict[str, Any]) -> Any:
    """Give the logger the run that `wandb.init` makes of these settings and its own, and return that run."""
    wandb_logger._wandb_init.update(settings)
    wandb_logger._id = settings["id"]
    wandb_logger._experiment = None
    return wandb_logger.experiment


def has_mlflow_run(mlflow_logger: Any) -> bool:
    """Tell whether the logger has a run, without making it create one."""
    return mlflow_logger._run_id is not None


def logs_in_background(mlflow_logger: Any) -> bool:
    """Tell whether the logger sends its rows from another thread."""
    return mlflow_logger._log_batch_kwargs.get("synchronous") is False


def set_mlflow_run(mlflow_logger: Any, run_id: str, experiment_id: str) -> None:
    """Have the logger log to an existing run."""
    mlflow_logger._run_id = run_id
    mlflow_logger._experiment_id = experiment_id
