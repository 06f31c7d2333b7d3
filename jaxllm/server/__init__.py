"""An HTTP server with OpenAI's API over one `LLM`. Only `options` imports without the `serve` extra."""
