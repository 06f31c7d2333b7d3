"""PEFT's files for a LoRA adapter, read and written."""

from jaxllm.checkpoint.peft.adapter import PeftAdapter
from jaxllm.checkpoint.peft.reading import read_adapter
from jaxllm.checkpoint.peft.settings import read_settings
from jaxllm.checkpoint.peft.writing import write_adapters

__all__ = ["PeftAdapter", "read_adapter", "read_settings", "write_adapters"]
