"""Between text and tokens: chat templates, tool calls, grammars and streaming."""
