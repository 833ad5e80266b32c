"""Chat templates of our own, each with the traits of one family's."""

from typing import NamedTuple

from tests.tiny import TEMPLATE, tiny_model, tiny_tokenizer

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
_DATE = "<|system|>Today is {{ strftime_now('%d %b %Y') }}, a {{ strftime_now('%A') }}.<|end|>"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH_ARGUMENT = "{% for k, v in c.function.arguments.items() %}BODY{% endfor %}"
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"


def _with_calls(call, before="", between="", after="", head="", opening=""):
    each = f"{call}{{{{ '' if loop.last else '{between}' }}}}"
    loop = f"{{% for c in m.tool_calls %}}{each}{{% endfor %}}"
    calls = f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + calls + "<|end|>{% endfor %}"
    return (
        f"{head}{_TOOLS}{turns}{{% if add_generation_prompt %}}<|assistant|>{opening}{{% endif %}}"
    )


def _arguments(body):
    return _EACH_ARGUMENT.replace("BODY", body)


_SMOLLM3 = (
    _DATE
    + "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    + "<|system|>{{ system.replace('/no_think', '').strip() }}"
    + "{% if tools %}{{ tools | tojson }} Use <tool_call></tool_call>.{% endif %}<|end|>"
    + "{% for m in messages if m.role != 'system' %}"
    + "<|{{ m.role.replace('tool', 'user') }}|>{{ m.content }}<|end|>{% endfor %}"
    + "{% if add_generation_prompt %}<|assistant|>"
    + "{% if '/no_think' in system or enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
    + "{% endif %}"
)
_GEMMA3 = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must take turns') }}{% endif %}"
    "<|{{ m.role }}|>{{ system if loop.first }}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_HARMONY = (
    _DATE
    + _TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    + "{% set c = m.tool_calls[0] %} to=functions."
    + f"{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    + "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    + "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_LLAMA_CONTENT = (
    "{{ raise_exception('One call at a time') if m.tool_calls | length > 1 }}"
    "{{ m.content | tojson if m.role == 'tool' else m.content }}"
)
# It lists tools and has a turn for their results, but leaves calls to the message's text.
_RESULTS_ONLY = (
    _TOOLS + "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_THINK = ("<think>", "</think>")


class Family(NamedTuple):
    template: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    has_tools: bool = True
    """Its template both lists tools and writes calls."""

    def tokenizer(self):
        tokenizer = tiny_tokenizer(self.template)
        tokenizer.add_tokens(list(self.special), special_tokens=True)
        tokenizer.add_tokens(list(self.added))
        return tokenizer

    def model(self, **overrides):
        return tiny_model(vocab_size=1520, **overrides)


FAMILIES = {
    "qwen2": Family(HERMES),
    "qwen3": Family(
        HERMES.removesuffix("{% endif %}") + _NO_THOUGHT + "{% endif %}",
        ("<|im_start|>", "<|im_end|>"),
        (*_THINK, "<tool_call>", "</tool_call>"),
    ),
    "llama3": Family(
        _with_calls(f'{{"name": "{_NAME}", "parameters": {_JSON}}}', head=_DATE).replace(
            "{{ m.content }}", _LLAMA_CONTENT
        )
    ),
    "mistral": Family(_with_calls("{{ c.function | tojson }}", "<s>[", ", ", "]")),
    "mistral3": Family(
        _with_calls(f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}", head=_DATE),
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "gpt-oss": Family(
        _HARMONY, ("<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|constrain|>")
    ),
    "qwen3.5": Family(
        _with_calls(
            f"<tool_call>\n<function={_NAME}>\n"
            + _arguments("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            opening="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
        ),
        added=(*_THINK, "<tool_call>", "</tool_call>"),
    ),
    "lfm2": Family(
        _with_calls(
            _NAME
            + "("
            + _arguments("{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}")
            + ")",
            *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "gemma4": Family(
        _with_calls(
            f"<|tool_call>call:{_NAME}{{{{ '{{' }}}}"
            + _arguments("""{{ k }}:<|"|>{{ v }}<|"|>{{ '' if loop.last else ',' }}""")
            + "}<tool_call|>"
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "smollm3": Family(_SMOLLM3, added=(*_THINK, "<tool_call>", "</tool_call>"), has_tools=False),
    "lfm2.0": Family(_RESULTS_ONLY, ("<|tool_call_start|>", "<|tool_call_end|>"), has_tools=False),
    "granite3.3": Family(_RESULTS_ONLY, ("<|tool_call|>",), has_tools=False),
    "smollm2": Family(TEMPLATE, has_tools=False),
    "gemma3": Family(_GEMMA3, has_tools=False),
    "unknown calls": Family(
        _with_calls(f"<call={_NAME}>" + _arguments("<{{ k }}:{{ v }}>")), has_tools=False
    ),
}
