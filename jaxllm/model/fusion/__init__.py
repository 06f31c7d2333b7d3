"""A faster schedule for the blocks that it knows. It computes what they say, in fewer and better launches.

It takes a block only if the exact type of each of its parts is listed in `branches.py`. Any other block is
called as it is written. Nothing outside this folder knows of prefetching, counters or the next layer.
"""

from jaxllm.model.fusion.schedule import fused_block, takes
from jaxllm.model.fusion.stream import Carry

__all__ = ["Carry", "fused_block", "takes"]
