import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infer.errors import InferError
from infer.text import template_budget
from infer.text.sandbox import Template

HELLO = [{"role": "user", "content": "Hello"}]
BIG = "{% set big = 'ab' * 400000 %}"


def render(source, messages=HELLO, **variables):
    return Template(source, Path("model.gguf")).render({"messages": messages, **variables})


def repeated(change, start="'ab'", end="{{ ns.a }}"):
    return (
        f"{{% set ns = namespace(a={start}) %}}{{% for _ in range(99) %}}{{% set ns.a = {change} %}}{{% endfor %}}{end}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ 9**(9**9) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(width=10**10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '%*s' | format(10**10, 'a') }}",
        "{{ '{:{}}'.format('a', '9999999999') }}",
        "{{ [[[1]]] | tojson(indent=10**9) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ [1] | slice(10**10) | list }}",
        "{{ 1 | round(-10**9) }}",
        "{{ ('\n' * 99999) | indent(99999, blank=true) }}",
        "{{ range(99999) | map('center', 9999) | list }}",
        "{{ ([[1]] * 9999) | sum(start=[]) }}",
        BIG + "{{ big.replace('a', big) }}",
        BIG + "{{ big | replace(new=big, old='') }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ big | join(big) }}",
        BIG + "{{ big.join(range(999) | map('string')) }}",
        BIG + "{{ range(9999) | map(attribute='x', default=big) | join }}",
        BIG + "{{ ([namespace(a=big)] * 9999) | join(attribute='a') }}",
        BIG + "{{ ('{0.a}' * 9999).format(namespace(a=big)) }}",
        BIG + "{{ ('{0}' * 9999).format(big) }}",
        BIG + "{{ big.strip('c' * 400000 + 'ab') }}",
        BIG + "{{ " + " ~ ".join(["big"] * 99) + " }}",
        BIG + "{% set all %}{% for _ in range(9999) %}{{ big }}{% endfor %}{% endset %}",
        BIG + "{% macro f(text) %}{{ f(text[1:]) }}{% endmacro %}{{ f(big) }}",
        "{% for _ in range(99999) %}" + "text " * 999 + "{% endfor %}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        repeated("ns.a + ns.a"),
        repeated("ns.a ~ ns.a"),
        repeated("ns.a * ns.a", start="3"),
        repeated("(ns.a, ns.a)", end="{{ {ns.a: 1} | length }}"),
        repeated("ns.a | tojson", start="'\"'"),
    ],
    ids=lambda source: source.removeprefix(BIG)[:70],
)
def test_a_template_is_stopped_before_it_takes_much_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(InferError, match=r"(more memory than a template may have|has no bound), and was stopped"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% set all = range(99999) %}{% for a in all %}{% for b in all %}{% endfor %}{% endfor %}",
        "{% set all = range(99999) %}{% for a in all %}{% for b in all if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        BIG + "{{ (['aab'] * 9999) | select('in', big) | list }}",
    ],
)
def test_a_template_is_stopped_when_its_time_is_up(source, monkeypatch):
    monkeypatch.setattr(template_budget, "SECONDS", 0.05)
    with pytest.raises(InferError, match=r"did not finish in .* seconds.*--raw"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ raise_exception.__globals__['__builtins__'] }}",
        "{{ (messages | attr('__class__')).mro() }}",
        "{{ '{0.__class__.__base__}'.format(messages) }}",
        "{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}",
        "{{ self._TemplateReference__context.environment }}",
        "{{ messages[0].clear() }}",
        "{{ 'a'.encode('punycode') }}",
        "{{ lipsum(10**9) }}",
        "{% include 'config.json' %}",
        "{{ 1" + " + 1" * 9999 + " }}",
        "a" * (2**19 + 1),
        "{{ a }}" * 2**15,
    ],
    ids=lambda source: source[:60],
)
def test_a_template_reaches_nothing_outside_itself(source):
    with pytest.raises(InferError, match=r"unsafe|undefined|no loader|recursion|the limit"):
        render(source)


def test_a_long_conversation_raises_the_limits():
    messages = [{"role": "user", "content": "word " * 2000}] * 200
    source = (
        "{% set ns = namespace(text='') %}{% for message in messages %}"
        "{% set ns.text = ns.text + message.content.replace(' ', '_') ~ messages[loop.index:] | length %}"
        "{% endfor %}{{ ns.text | trim }}"
    )
    assert render(source, messages) == "".join("word_" * 2000 + str(n) for n in range(199, -1, -1))


@pytest.mark.thorough
def test_published_templates_render_as_in_plain_jinja(llama_cpp_models):
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    plain.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "description": "F. " * 99, "parameters": parameters}}] * 50
    messages = [{"role": role, "content": "Some words.\n" * 150} for role in ["user", "assistant"] * 150][:-1]
    variables = {"tools": tools, "add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    wanted = {}
    for source in (file.read_text("utf-8") for file in sorted(llama_cpp_models.glob("templates/*.jinja"))):
        with suppress(Exception):  # It takes no such conversation, or it needs more of transformers' dialect.
            wanted[source] = plain.from_string(source).render(messages=messages, **variables)
    assert len(wanted) > 40
    for source, text in wanted.items():
        assert "strftime_now" in source or render(source, messages, **variables) == text
