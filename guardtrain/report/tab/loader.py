"""TensorBoard's entry point. If importing this failed, TensorBoard would not start, so all else is left to `load`."""

from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class MemoryTabLoader(TBLoader):  # type: ignore[misc]
    """Loads the Memory tab when TensorBoard asks for it."""

    def load(self, context: Any) -> Any:
        from guardtrain.report.tab.plugin import MemoryTab

        return MemoryTab(context)
