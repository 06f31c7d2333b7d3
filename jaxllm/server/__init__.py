"""An HTTP server with OpenAI's API over one `LLM`. Only `settings` imports without the `serve` extra."""
