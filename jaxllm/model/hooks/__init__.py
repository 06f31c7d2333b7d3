"""A caller's functions that read or steer a pass through the model; see docs/hooks.md."""

from jaxllm.model.hooks.calls import Hook, anywhere, hook_spec, with_state
from jaxllm.model.hooks.functions import HookFunction
from jaxllm.model.hooks.state import RowState

__all__ = ["Hook", "HookFunction", "RowState", "anywhere", "hook_spec", "with_state"]
