"""This package has what lies between text and tokens: templates, tool calls, grammars, streams."""
