"""The words for memory that is free, but that the allocator cannot reuse."""

from guardtrain.common.sizes import format_size
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

SEGMENTS_ADVICE = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes"


def describe(finding: Finding) -> Words:
    """Describe a fragmented heap, or fragmented blocks on a device.

    Details:
        stranded: The free bytes inside a device's blocks.
        pinned_by: The holder of the small tensors that lie between the heap's holes.
    """
    stranded = finding.details.get("stranded")
    if isinstance(stranded, (int, float)):
        return Words(f"{format_size(stranded)} is free inside blocks that are partly in use", SEGMENTS_ADVICE)
    advice = "set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc"
    if pinned_by := finding.details.get("pinned_by"):
        advice = f"keep numbers (.item(), .tolist()) and not small tensors in {pinned_by}. Or {advice}"
    return Words("malloc keeps freed memory that it cannot reuse (a fragmented heap)", advice, is_routine=True)
