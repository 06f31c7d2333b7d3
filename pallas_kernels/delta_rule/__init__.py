"""The gated delta rule of Gated DeltaNet, with the convolution and the gates before it.

Each value head keeps a matrix S from keys to values. A token decays it, corrects what it gives for the
token's key, and reads it with the token's query:

    S = decay * S;  S = S + beta * outer(k, v - k @ S);  out = q @ S

Every back end runs it in XLA.
"""

from pallas_kernels.delta_rule.operands import DeltaWeights, Runs, Sizes, States, copy_states, empty_states
from pallas_kernels.delta_rule.xla.ragged import ragged_delta_rule
from pallas_kernels.delta_rule.xla.whole import delta_rule

__all__ = [
    "DeltaWeights",
    "Runs",
    "Sizes",
    "States",
    "copy_states",
    "delta_rule",
    "empty_states",
    "ragged_delta_rule",
]
