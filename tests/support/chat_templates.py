"""Chat templates written for the tests. Each has the habits of a published one, named in its key."""

_ANY_ROLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
_TAKE_SYSTEM = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set system = messages[0].content if has_system else '' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
_MUST_ALTERNATE = (
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"
)
_BODIES = {
    # Prints whatever role it is given, and knows nothing of tools.
    "chatml": _ANY_ROLE,
    # Passes over other roles in silence.
    "phi3": (
        "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
        "<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    ),
    # Reads tools from a field of the system message.
    "phi4_mini": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if m.role == 'system' and 'tools' in m %}{{ '<tools>' + m.tools + '</tools>' }}{% endif %}"
        "<end>{% endfor %}"
    ),
    "gemma2": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        + _MUST_ALTERNATE
        + "<{{ m.role }}>{{ m.content | trim }}<end>{% endfor %}"
    ),
    # Takes every role but the user's for the assistant's.
    "two_roles": (
        "{% for m in messages %}<{{ 'user' if m.role == 'user' else 'assistant' }}>{{ m.content }}<end>"
        "{% endfor %}"
    ),
    # Reads content only as a list of parts.
    "smolvlm": (
        "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}<end>"
        "{% endfor %}"
    ),
    # Keeps only the last system message. Shows calls only without content, and needs arguments as a string.
    "r1_distill": (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
        "{% for m in messages %}"
        "{% if m.role == 'assistant' and m.content is none %}{% for c in m.tool_calls %}"
        "{{ '<call>' + c.function.name + ' ' + c.function.arguments }}{% endfor %}<end>"
        "{% elif m.role == 'assistant' %}<assistant>{{ m.content.split('</think>') | last }}<end>"
        "{% elif m.role in ('user', 'tool') %}<{{ m.role }}>{{ m.content }}<end>{% endif %}{% endfor %}"
    ),
    # One call for each turn, and no text beside it.
    "llama3_1": (
        _TAKE_SYSTEM
        + "<system>{{ system }}{% for t in tools or [] %}{{ t | tojson(indent=4) }}{% endfor %}<end>"
        "{% for m in turns %}{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        '{% set f = m.tool_calls[0].function %}<assistant>{"name": "{{ f.name }}", '
        '"parameters": {{ f.arguments | tojson }}}<end>'
        "{% elif m.role == 'tool' %}<ipython>{{ m.content | tojson }}<end>"
        "{% else %}<{{ m.role }}>{{ m.content | trim }}<end>{% endif %}{% endfor %}"
    ),
    # Wants ids of nine characters, and shows the system message only if the last turn is the user's.
    "mistral_nemo": (
        _TAKE_SYSTEM
        + "{% for m in turns if m.role != 'tool' and not m.tool_calls %}"
        + _MUST_ALTERNATE
        + "{% endfor %}"
        "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in turns %}"
        "{% for id in (m.tool_calls or []) | map(attribute='id') | list"
        " + [m.tool_call_id] * (m.role == 'tool') %}"
        "{% if id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}{% endfor %}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
        "{% elif m.role == 'user' %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }}]{{ m.content }}"
        "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
        "{% else %}{{ raise_exception('unknown role') }}{% endif %}{% endfor %}"
    ),
    # Expresses everything.
    "qwen": (
        "{% if tools %}<tools>{{ tools | tojson }}<end>{% endif %}"
        "{% for m in messages if m.role in ('system', 'developer', 'user', 'assistant', 'tool') %}"
        "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<end>{% endfor %}"
    ),
    # Fails without tools, and on a tool that has no description.
    "hermes_tool_use": (
        "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}"
        'Answer <tool_call>{"name": NAME}</tool_call>' + _ANY_ROLE
    ),
    # Its calls are in hermes' tags, but are not JSON.
    "glm": (
        "{% if tools %}{{ tools | tojson }} Answer <tool_call>{function-name}{% endif %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<arg>{{ k }}={{ v }}"
        "{% endfor %}</tool_call>{% endfor %}<end>{% endfor %}"
    ),
    # Has the words that a search of its text would take for support.
    "mentions": '{# tools, tool_calls, developer, <tool_call>{"name" #}' + _ANY_ROLE,
}
TEMPLATES = {
    name: body + "{% if add_generation_prompt %}<assistant>{% endif %}" for name, body in _BODIES.items()
}

_TOOLS_AS_JSON = "{% if tools %}<tools>{{ tools | tojson }}<end>{% endif %}"
_ROLES = "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<{{ m.role }}>"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_KEYWORDS = (
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
)
_OFF = "enable_thinking is defined and not enable_thinking"
# Each is the text for the messages, and then the generation prompt.
_AGENT_BODIES = {
    # The model opens its thinking, and the template can close it beforehand.
    "qwen3": (
        _TOOLS_AS_JSON + _ROLES + _THOUGHT + "{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<end>{% endfor %}",
        "<assistant>{% if " + _OFF + " %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
    ),
    # The prompt opens the thinking. It refuses most efforts, and writes values as Python prints them.
    "qwen3_5": (
        "{% if not (" + _OFF + ") and reasoning_effort is defined %}"
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}{% endif %}"
        "Effort: {{ reasoning_effort }}.{% endif %}" + _TOOLS_AS_JSON + _ROLES + _THOUGHT + "{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}"
        "<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>{% endfor %}<end>{% endfor %}",
        "<assistant>{{ '<think>\n\n</think>\n\n' if " + _OFF + " else '<think>\n' }}",
    ),
    # Results stand inside the model's turn, before its text. After them, the prompt opens the thinking.
    "gemma4": (
        "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
        "{% for k, each in v | dictsort %}{{ k }}:{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is sequence %}[{% for each in v %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        + _TOOLS_AS_JSON
        + "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>"
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}"
        "<tool_call|>{% endfor %}{% for c in m.tool_calls %}"
        "{% for r in messages if r.tool_call_id == c.id %}<|tool_response>{{ r.content }}{% endfor %}"
        "{% endfor %}{{ m.content }}{{ '<end>' if m.content }}{% endfor %}",
        "{% if messages[-1].role != 'tool' %}<assistant>"
        "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}"
        "{% elif enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}",
    ),
    # Shows one call in a turn, with either text or thinking. It prints any effort.
    "gpt_oss": (
        "Effort: {{ reasoning_effort or 'medium' }}." + _TOOLS_AS_JSON + "{% for m in messages %}"
        "{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
        "{% if m.content or m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
        "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ m.content }}<|end|>{% endif %}{% endfor %}",
        "<|start|>assistant",
    ),
    # It has two efforts.
    "ministral3": (
        "{% if reasoning_effort | default('none') not in ('none', 'high') %}{{ raise_exception('effort') }}"
        "{% endif %}Effort: {{ reasoning_effort }}." + _TOOLS_AS_JSON + _ROLES + "{% if m.reasoning %}"
        "[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]"
        "{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}",
        "<assistant>",
    ),
    # These two ask for a format of calls, but do not show earlier ones.
    "smollm3": (
        "Think in <think> and </think>." + _TOOLS_AS_JSON + "{% if tools %}"
        '<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>{% endif %}' + _ANY_ROLE,
        "<assistant>",
    ),
    "granite3_3": (
        "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
        + _TOOLS_AS_JSON
        + "{% if tools %}Call with <|tool_call|> and a JSON list.{% endif %}"
        + _ANY_ROLE,
        "<assistant>",
    ),
    "olmo3": (
        _TOOLS_AS_JSON + _ROLES + "{{ m.content }}{% if m.tool_calls %}<function_calls>"
        "{% for c in m.tool_calls %}" + _KEYWORDS + "{{ '\n' if not loop.last }}{% endfor %}</function_calls>"
        "{% endif %}<end>{% endfor %}",
        "<assistant>",
    ),
    # Takes calls only as text, in a field of its own.
    "olmo3_think": (
        _ROLES + "{{ m.content }}{% if 'function_calls' in m %}"
        "<function_calls>{{ m.function_calls }}</function_calls>{% endif %}<end>{% endfor %}",
        "<assistant><think>",
    ),
    "llama3_2_pythonic": (
        _TOOLS_AS_JSON
        + _ROLES
        + "{{ m.content }}{% if m.tool_calls %}[{% for c in m.tool_calls %}"
        + _KEYWORDS
        + "{{ ', ' if not loop.last }}{% endfor %}]{% endif %}<end>{% endfor %}",
        "<assistant>",
    ),
}
AGENT_TEMPLATES = {
    name: body + "{% if add_generation_prompt %}" + ending + "{% endif %}"
    for name, (body, ending) in _AGENT_BODIES.items()
}
"""Those of models that think, or whose calls are not in the three oldest formats."""
