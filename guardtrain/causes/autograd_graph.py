"""Tensors that are kept with their graphs."""

from guardtrain.causes.words import Words
from guardtrain.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``from_backward``; ``gains_entries``, if its holder is a container that gets longer."""
    if finding.details.get("from_backward"):
        return Words(
            "backward(create_graph=True) makes a tensor and its .grad own each other",
            "use torch.autograd.grad(..., create_graph=True), or set .grad = None after use",
        )
    if finding.details.get("gains_entries"):
        return Words(
            "the tensors that are kept pin their autograd graphs",
            "store .detach() or .item(), and clear it when it has been used",
        )
    return Words(
        "each step's autograd graph is chained to the last one", "update it under torch.no_grad(), or store .detach()"
    )
