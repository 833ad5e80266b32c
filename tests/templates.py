"""Chat templates that write tool calls in the ways of three model families."""

HERMES = r"""
{%- if tools %}<|im_start|>system
To use a tool, write its name and arguments as JSON within <tool_call></tool_call>. The tools:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
_TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
_OPEN = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def _with_calls(call, before="", between="", after=""):
    each = f"{call}{{{{ '' if loop.last else '{between}' }}}}"
    loop = f"{{% for c in m.tool_calls %}}{each}{{% endfor %}}"
    calls = f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"
    return _TOOLS + _TURNS.replace("CALLS", calls) + _OPEN


BARE_JSON = _with_calls(
    ' {"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)
MARKED_LIST = _with_calls("{{ c.function | tojson }}", before="<s>[", between=", ", after="]")
XML = _with_calls(
    "<call={{ c.function.name }}>{% for k in c.function.arguments %}<{{ k }}>{% endfor %}"
)
