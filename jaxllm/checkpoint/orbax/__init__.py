"""jaxllm's own format, which docs/saving.md describes."""
