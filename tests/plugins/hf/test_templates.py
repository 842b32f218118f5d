"""Templates with the habits of real ones: what reaches the tokens, and what the launch is told."""

import copy
import itertools
import json
import pickle
import random

import pytest

from hookloop_hf._tokens.encoder import NO_LABEL, SampleEncoder
from hookloop_hf._tokens.messages import chat_of, messages_in
from hookloop_hf._tokens.records import Completion, LineError

MARKS = ["<U>", "<A>", "<R>", "<call>", "</call>", "<go>", "<final>"]
ASK = "{% if add_generation_prompt %}<A>{% endif %}"
OPENING = "{{ {'user': '<U>', 'assistant': '<A>', 'tool': '<R>'}.get(m.role, m.role + ':') }}"
THOUGHT = "<think>hm</think>fox"


def template(body="{{ m.content }}", *, only="", close="<|end|>", start="", ask=ASK):
    return f"{start}{{% for m in messages {only} %}}{OPENING}{body}{close}{{% endfor %}}{ask}"


def with_calls(arguments, *, call="c.function", of="m.tool_calls", **options):
    written = f"<call>{{{{ {call}.name }}}} {arguments.replace('ARGS', call + '.arguments')}</call>"
    return template(f"{{{{ m.content }}}}{{% for c in {of} %}}{written}{{% endfor %}}", **options)


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def call(arguments='{"port": "Bodø"}', name="tide", **more):
    return {"function": {"name": name, "arguments": arguments}, **more}


def calling(*calls, content=None, **more):
    return said("assistant", content, tool_calls=list(calls or [call()]), **more)


ONE, TWO, FOX = said("user", "one"), said("user", "two"), said("assistant", "fox")


@pytest.fixture(scope="module")
def marking_tokenizer(tokenizer):
    extended = copy.deepcopy(tokenizer)
    extended.add_tokens(MARKS, special_tokens=True)
    return extended


@pytest.fixture
def encoder_for(marking_tokenizer):
    def encoder_for(source, stops=("</s>",), **options):
        marking_tokenizer.chat_template = source
        ids = marking_tokenizer.convert_tokens_to_ids(list(stops))
        return SampleEncoder(marking_tokenizer, 4096, len(marking_tokenizer), ids, **options)

    return encoder_for


@pytest.fixture
def read(encoder_for, marking_tokenizer):
    """The text and its losses. Labels are in brackets, and `a/b` is the label a at the id b."""
    decode = marking_tokenizer.decode

    def read(source, *messages, tools=None, **options):
        encoder = encoder_for(source, **options)
        chat = chat_of([], messages_in({"m": copy.deepcopy(list(messages))}, "m"), tools)
        losses, sample = encoder.check(chat), encoder.encode(chat)
        text, pairs = "", zip(sample.ids, sample.labels, strict=True)
        for kind, run in itertools.groupby(
            pairs, lambda p: p[1] != NO_LABEL and 1 + (p[0] != p[1])
        ):
            ids, labels = zip(*run, strict=True)
            forms = "{0}", "[{0}]", "[{1}/{0}]"
            text += forms[kind].format(decode(ids), decode(labels) if kind else "")
        return text.replace("][", ""), losses

    return read


# Messages


def test_roles_in_any_case_and_content_in_parts(read):
    parts = [{"type": "text", "text": "o"}, {"type": "input_text", "text": "ne", "image": None}]
    answer = [{"type": "thinking", "thinking": "hm"}, {"type": "output_text", "text": "fox"}]
    source = template("{{ m.reasoning_content }};{{ m.content }}")
    found = read(source, said("USER", parts), said("Assistant", answer))
    assert found == ("<U>;one<|end|><A>[hm;fox<|end|>]", [])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": {"url": "a.png"}}, 'part of type "image_url"'),
        ({"type": "text", "text": "a", "train": False}, "cannot be left out of the loss"),
        ({"type": "text"}, '"text" must be text'),
    ],
)
def test_a_part_that_cannot_be_trained_on(read, part, message):
    with pytest.raises(LineError, match=message):
        read(template(), said("user", [part]), FOX)


def test_a_template_that_wants_parts(read):
    source = template("{% for part in m.content %}{{ part['text'] or '' }}{% endfor %}")
    assert read(source, ONE, FOX, TWO, FOX)[0] == (
        "<U>one<|end|><A>[fox<|end|>]<U>two<|end|><A>[fox<|end|>]"
    )


def test_a_refusal_and_a_tools_data_are_text(read):
    talk = ONE, said("tool", [{"type": "tide", "m": 2}]), said("assistant", refusal="no")
    assert read(template(), *talk) == (
        '<U>one<|end|><R>[{"type": "tide", "m": 2}]<|end|><A>[no<|end|>]',
        [],
    )


@pytest.mark.parametrize("switch", [{"train": False}, {"masked": True}, {"loss_mask": 0}])
def test_other_trainers_switches_leave_a_turn_out_of_the_loss(read, switch):
    found = read(template(), ONE | switch, FOX | switch, TWO, FOX)
    assert found == ("<U>one<|end|><A>fox<|end|><U>two<|end|><A>[fox<|end|>]", [])


KNOWN = "if m.role in ('system', 'user', 'assistant', 'tool')"
FIRST_SYSTEM = "if m.role in ('user', 'assistant') or (m == messages[0] and m.role == 'system')"


@pytest.mark.parametrize(
    ("only", "talk", "expected"),
    [
        ("", [said("developer", "a"), ONE], "developer:a<|end|><U>one"),
        (KNOWN, [said("developer", "a"), ONE], "system:a<|end|><U>one"),
        (KNOWN, [ONE, said("function", "a"), said("ipython", "b")], "<R>a<|end|><R>b"),
        (FIRST_SYSTEM, [said("system", "a"), said("developer", "b"), ONE], "a\n\nb<|end|><U>one"),
    ],
)
def test_a_role_that_the_template_knows_by_another_name(read, only, talk, expected):
    text, losses = read(template(only=only), *talk, FOX)
    assert (text.endswith(f"{expected}<|end|><A>[fox<|end|>]"), losses) == (True, [])


def test_a_system_message_that_the_template_writes_only_in_a_prompt(read):
    system = "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    body = system + "{{ messages[0].content }} - {% endif %}{{ m.content }}"
    found = read(template(body, only="if m.role != 'system'"), said("system", "a"), ONE, FOX)
    assert found == ("<U>a - one<|end|><A>[fox<|end|>]", [])


# Reasoning

CUTS = "{{ m.content.split('</think>')[-1] }}"
READS_KEY = "{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}"


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (READS_KEY + "{{ m.content }}", "(hm)fox"),
        ("{{ m.reasoning }};{{ m.content }}", "hm;fox"),
        ("{{ m.content }}", "<think>\nhm\n</think>\n\nfox"),
        (CUTS, "<think>\nhm\n</think>\n\nfox"),
    ],
)
def test_reasoning_under_a_key_is_learnt(read, key, body, expected):
    text, losses = read(template(body), ONE, FOX | {key: "hm"})
    assert (text.partition("<A>")[2], losses) == (f"[{expected}<|end|>]", [])


@pytest.mark.parametrize(
    ("body", "content", "expected"),
    [
        ("{{ m.content }}", THOUGHT, THOUGHT),
        (CUTS, THOUGHT, THOUGHT),
        (CUTS, f"so {THOUGHT}{THOUGHT}", f"so {THOUGHT}{THOUGHT}"),
        (CUTS, "hm</think>fox", "<think>\nhm</think>fox"),
        (READS_KEY + CUTS, THOUGHT, "(hm)fox"),
        ("{% if m.role != 'user' %}<think></think>{% endif %}{{ m.content }}", THOUGHT, THOUGHT),
    ],
)
def test_reasoning_in_the_content_is_learnt(read, body, content, expected):
    text, losses = read(template(body), ONE, said("assistant", content))
    assert text.replace("[", "") == f"<U>one<|end|><A>{expected}<|end|>]"
    assert (text.index("[") <= text.index("hm"), losses) == (True, [])


@pytest.mark.parametrize("earlier", [said("assistant", THOUGHT), FOX | {"thinking": "hm"}])
def test_earlier_reasoning_is_a_loss_only_in_a_turn_to_be_learnt(read, earlier):
    last = said("assistant", THOUGHT)
    text, [loss] = read(template(CUTS), ONE, earlier, TWO, last)
    assert text == f"<U>one<|end|><A>[fox<|end|>]<U>two<|end|><A>[{THOUGHT}<|end|>]"
    assert "leaves out the reasoning" in loss
    assert read(template(CUTS), ONE, earlier | {"weight": 0}, TWO, last)[1] == []


# Tool calls

OBJECT, TEXT = {"port": "Bodø"}, '{"port": "Bodø"}'
JSON = "{{ ARGS | tojson }}"
ITEMS = "{% for k, v in ARGS.items() %}{{ k }}={{ v }}{% endfor %}"
CALLED = f"<U>one<|end|><A>[<call>tide {TEXT}</call><|end|>]"


@pytest.mark.parametrize(
    "turn",
    [
        calling(call(TEXT)),
        calling(call(OBJECT)),
        calling(call(json.dumps(TEXT))),
        calling({"name": "tide", "arguments": OBJECT, "id": None}),
        said("assistant", tool_calls=json.dumps([call(TEXT)])),
        said("assistant", function_call=call(TEXT)["function"], tool_calls=[]),
    ],
    ids=["text", "object", "twice", "flat", "table", "function_call"],
)
@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (with_calls(JSON), TEXT),
        (with_calls("{{ ARGS }}"), TEXT),
        (with_calls("{{ c.type[:0] + ARGS }}"), TEXT),
        (with_calls(JSON, call="c"), TEXT),
        (with_calls(ITEMS), "port=Bodø"),
    ],
    ids=["tojson", "print", "concatenate", "flat", "items"],
)
def test_any_form_of_call_through_any_form_of_template(read, turn, source, arguments):
    assert read(source, ONE, turn) == (CALLED.replace(TEXT, arguments), [])


def test_a_template_that_takes_either_form_gets_the_text_as_it_was_written(read):
    source = with_calls("{{ ARGS if ARGS is string else ARGS | tojson }}")
    assert '<call>tide {"a":1}</call>' in read(source, ONE, calling(call('{"a":1}')))[0]


EXCHANGE = [
    ONE,
    calling(call("{}", "f", id="call_first"), call("", "g", id="call_second")),
    said("tool", "G", tool_call_id="call_second"),
    said("tool", "F", tool_call_id="call_first"),
]


def test_a_template_that_writes_one_call_a_turn_gets_them_in_turn(read):
    assert read(with_calls(JSON, of="(m.tool_calls or [])[:1]"), *EXCHANGE) == (
        "<U>one<|end|><A>[<call>f {}</call><|end|>]<R>F<|end|>"
        "<A>[<call>g {}</call><|end|>]<R>G<|end|>",
        [],
    )


def test_a_template_that_takes_only_short_ids(read):
    strict = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    source = with_calls(strict + JSON + "{{ c.id }}", close="{{ m.tool_call_id }}<|end|>")
    assert read(source, *EXCHANGE)[0] == (
        "<U>one<|end|><A>[<call>f {}call00001</call><call>g {}call00002</call><|end|>]"
        "<R>Gcall00002<|end|><R>Fcall00001<|end|>"
    )


def test_a_template_that_writes_a_reply_within_the_turn_of_its_call(read):
    source = (
        "{% for m in messages %}{% if m.role != 'tool' %}" + OPENING + "{{ m.thinking }}"
        "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "</call>{% endfor %}{% if m.tool_calls %}<R>{{ loop.nextitem.content if not loop.last }}"
        "{% endif %}{{ m.content }}{{ '<|end|>' if not m.tool_calls }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<A>(no thoughts){% endif %}"
    )
    reply = said("tool", "high")
    assert read(source, ONE, calling(content="<think>hm</think>"), reply, FOX) == (
        f"<U>one<|end|><A>[hm<call>tide{TEXT}</call><R>]high<A>[fox<|end|>]",
        [],
    )
    [loss] = read(source, ONE, calling(content="wait"), reply, FOX)[1]
    assert "after the tool's reply, where it is not learnt" in loss


@pytest.mark.parametrize(
    "start",
    [
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}",
        "{{ 'tide' if 'tide' in (messages[0].tools or '') else messages[0].tools }}",
    ],
)
def test_tools_are_put_where_the_template_reads_them(read, start):
    text, losses = read(template(start=start), ONE, FOX, tools=[{"name": "tide"}])
    assert (text.startswith("tide"), losses) == (True, [])


# What cannot be made right

ONLY_CALL = with_calls(JSON).replace("m.content", "m.content if not m.tool_calls")


@pytest.mark.parametrize(
    ("source", "talk", "what"),
    [
        (template(only=FIRST_SYSTEM), [ONE, said("system", "a"), FOX], 'the role "system"'),
        (template(only=FIRST_SYSTEM), [ONE, said("tool", "a"), FOX], 'the role "tool"'),
        (template(), [ONE, calling(content="wait")], 'leaves out "tool_calls"'),
        (template(), [ONE, calling(weight=0), FOX], 'leaves out "tool_calls"'),
        (ONLY_CALL, [ONE, calling(content="wait")], "the text beside a tool call"),
        (with_calls(""), [ONE, calling()], "leaves out the arguments"),
        (with_calls(JSON), [ONE, calling(call("port=Oslo"))], "as quoted text"),
        (with_calls(JSON, of="(m.tool_calls or [])[:1]"), EXCHANGE[:2], "all but one"),
        (template(), [ONE | {"name": "Ada"}, FOX], 'a message\'s "name"'),
        (template(), [ONE | {"images": ["a.png"]}, FOX], 'a message\'s "images"'),
        (template(), [ONE | {"train": True}, FOX], '"train" is not followed'),
        (template(), [ONE, FOX | {"label": False}], '"label" is not followed'),
        (template("{{ m.content.split('|')[-1] }}"), [ONE, said("assistant", "hm|fox")], "text of"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_loss_is_reported_in_one_sentence(read, source, talk, what):
    [loss] = read(source, *talk)[1]
    assert what in loss


def test_tools_that_are_left_out_are_reported(read):
    [loss] = read(template(), ONE, FOX, tools=[{"type": "function", "function": {"name": "f"}}])[1]
    assert 'leaves out "tools"' in loss


def test_a_message_that_would_be_refused_under_its_other_name_is_only_reported(read):
    late = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    source = template(late + "{{ m.content }}", only=KNOWN)
    text, [loss] = read(source, ONE, said("developer", "a"), FOX)
    assert text == "<U>one<|end|><A>[fox<|end|>]"
    assert 'the role "developer"' in loss


def test_trimming_and_escaping_raise_no_alarm(encoder_for):
    """A whole conversation passes, whatever its text, and is written as transformers writes it."""
    source = with_calls(JSON).replace("m.content", "m.content | trim | tojson")
    encoder, draw = pickle.loads(pickle.dumps(encoder_for(source))), random.Random(0)

    def text():
        return "".join(draw.choices([*"a \n\t\"\\'é{}<>🦊", "None", "think"], k=draw.randrange(6)))

    for _ in range(60):
        talk = [said(role, text(), id=text()) for role in ("system", "user", "tool", "assistant")]
        talk.append(calling(call({text(): text()}), content=text()))
        assert encoder.check(chat_of([], messages_in({"m": talk}, "m"), None)) == []


def test_the_launch_counts_the_samples_that_lose_something(tune, write, caplog):
    named = {"messages": [ONE | {"name": "Ada"}, FOX]}
    tune(sources={"s": {"files": write("s.jsonl", {"messages": [ONE, FOX]}, named, named)}})
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "2 of 3 samples" in warning
    assert 'leaves out a message\'s "name". Write what matters' in warning


# Stopping

TALK = ONE, FOX, TWO, FOX
LAST_DIFFERS = "{{ '<final>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
THINKS = "{% if m.thinking %}{{ m.thinking }}<|end|>{% endif %}{{ m.content }}"


@pytest.mark.parametrize(
    ("source", "options", "first", "last"),
    [
        (template(close=""), {"stops": ["</s>", "<U>"]}, "[fox<U>]", "[fox<U>]"),
        (template(close=""), {}, "[fox</s>/<U>]", "[fox</s>]"),
        (template(close="\n"), {}, "[fox\n</s>/<U>]", "[fox\n</s>]"),
        (template(), {}, "[fox<|end|>]<U>", "[fox<|end|>]"),
        (template(), {"is_adapter": True}, "[fox<|end|></s>/<U>]", "[fox<|end|></s>]"),
        (template(close=LAST_DIFFERS), {}, "[fox<|end|>]<U>", "[fox<final>]"),
        (template(THINKS, close=LAST_DIFFERS), {}, "[fox<final>/<|end|>]<U>", "[fox<final>]"),
        (template(ask="<A>"), {}, "[fox<|end|>]<U>", "[fox<|end|>]<A>"),
    ],
)
def test_each_turn_ends_in_a_stop_token(read, source, options, first, last):
    text, losses = read(source, *TALK, **options)
    assert text.split("two")[0] == text.partition("<A>")[0] + f"<A>{first}"
    assert (text.endswith(f"<A>{last}"), losses) == (True, [])


def test_a_call_ends_in_the_mark_of_its_reply_where_nothing_closes_it(read):
    text, _ = read(with_calls(JSON, close=""), ONE, calling(), stops=["</s>", "<U>", "<R>"])
    assert text.endswith("</call><R>]")


def test_an_adapter_whose_base_never_stops_is_reported(encoder_for):
    [loss] = encoder_for(None, stops=(), is_adapter=True).check(Completion("", "fox"))
    assert "export-hf --merge" in loss
    assert encoder_for(None, stops=()).check(Completion("", "fox")) == []
