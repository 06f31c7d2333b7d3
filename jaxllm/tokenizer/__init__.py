"""Prompts and conversations to token ids, and ids back to text."""

from jaxllm.tokenizer.chat import check_template_variables, encode_conversations
from jaxllm.tokenizer.loading import hidden_packages, load_tokenizer, own_tokenizer
from jaxllm.tokenizer.prompts import Conversation, Prompt, encode_prompts, is_conversation

__all__ = [
    "Conversation",
    "Prompt",
    "check_template_variables",
    "encode_conversations",
    "encode_prompts",
    "hidden_packages",
    "is_conversation",
    "load_tokenizer",
    "own_tokenizer",
]
