"""The assistant's turn: reading its reasoning and tool calls, and the grammar that enforces calls."""
