"""Tensors that are kept with their graphs."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``from_backward``, if a ``.grad`` has a graph; ``gains_entries``, if its holder gets longer."""
    if finding.details.get("from_backward"):
        return Words(
            "backward(create_graph=True) makes a tensor and its .grad own each other",
            "use torch.autograd.grad(..., create_graph=True), or set .grad = None after use",
        )
    if finding.path is None:
        return Words(
            "tensors stay alive with their autograd graphs. The guard found no Python object that holds them",
            "a tensor and its graph may own each other. Have saved-tensor hooks return .detach(). "
            "In an autograd Function, use ctx.save_for_backward",
        )
    if finding.details.get("gains_entries"):
        return Words(
            "tensors are kept, and each keeps its autograd graph alive",
            "store .detach() or .item(), and clear it when it has been used",
        )
    return Words(
        "each step's autograd graph is chained to the last one", "update it under torch.no_grad(), or store .detach()"
    )
