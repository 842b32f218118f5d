"""Which tokens the loss is on, read back as text with those in brackets."""

import itertools
from pathlib import Path

import pytest
import transformers

from hookloop import ConfigError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


TALK = [
    said("user", "one"),
    said("assistant", "fox"),
    said("user", "fox"),
    said("assistant", "dog"),
]


@pytest.fixture
def marked(batches, write, tokenizer):
    def marked(record, *, decoder=tokenizer, **options):
        [batch] = batches(sources={"s": {"files": write("s.jsonl", record)}}, **options)
        pairs = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
        return "".join(
            ("[{}]" if learnt else "{}").format(decoder.decode([token for token, _ in run]))
            for learnt, run in itertools.groupby(pairs, lambda pair: pair[0] == pair[1])
        )

    return marked


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "the fox", "id": 7, "messages": None}, "<s>[the fox</s>]"),
        ({"text": "<s>the fox</s>"}, "<s>[the fox</s>]"),
        ({"prompt": "the red", "completion": " fox"}, "<s>the red[ fox</s>]"),
        ({"prompt": "the red ", "completion": "fox"}, "<s>the red[ fox</s>]"),
        ({"prompt": "café \U0001f98a", "completion": "\U0001f415"}, "<s>café 🦊[🐕</s>]"),
        ({"prompt": "the", "completion": ""}, "<s>the[</s>]"),
    ],
)
def test_text_and_completions(marked, record, expected):
    assert marked(record) == expected


@pytest.mark.parametrize(
    ("record", "first"),
    [
        ({"messages": TALK}, "[fox<|end|>]"),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, "fox<|end|>"),
        ({"messages": [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]}, "fox<|end|>"),
    ],
)
def test_a_chat_teaches_the_assistants_turns_and_how_to_end_them(marked, record, first):
    assert marked(record) == (
        f"<|start|>user\none<|end|>\n<|start|>assistant\n{first}\n"
        "<|start|>user\nfox<|end|>\n<|start|>assistant\n[dog<|end|>]\n"
    )


def test_a_plain_template_from_a_file(marked):
    Path("plain.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    found = marked({"messages": TALK}, chat_template="plain.jinja")
    assert found == "user: one\nassistant:[ fox\n]user: fox\nassistant:[ dog\n</s>]"
    saved = transformers.AutoTokenizer.from_pretrained("runs/run/hf")
    assert saved.apply_chat_template(TALK[:1], tokenize=False) == "user: one\n"


def test_a_template_that_drops_earlier_reasoning(marked):
    Path("forgets.jinja").write_text(
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('|')[-1] }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    talk = [TALK[0], said("assistant", "hm|fox"), TALK[2], said("assistant", "ah|dog")]
    assert marked({"messages": talk}, chat_template="forgets.jinja") == (
        "<|start|>user\none<|end|>\n<|start|>assistant\n[fox<|end|>]\n"
        "<|start|>user\nfox<|end|>\n<|start|>assistant\n[ah|dog<|end|>]\n"
    )


def test_tools_and_their_calls_reach_the_template(marked):
    Path("tools.jinja").write_text(
        "{{ tools[0].name }};{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    talk = [TALK[0], said("assistant", None, tool_calls=[{"name": "f"}]), said("tool", "1")]
    found = marked({"messages": talk, "tools": [{"name": "f"}]}, chat_template="tools.jinja")
    assert found == "f;user:one<|end|>assistant:[f()<|end|>]tool:1<|end|>"


def test_a_call_that_the_template_leaves_out_is_not_learnt_as_silence(marked):
    talk = [TALK[0], said("assistant", None, tool_calls=[{"name": "f"}])]
    with pytest.raises(ConfigError, match=r's\.jsonl:1: .* leaves out "tool_calls"'):
        marked({"messages": talk})


def test_a_tokenizer_without_offsets_a_bos_or_a_template(marked, make_model):
    byte = transformers.ByT5Tokenizer()
    options = {"decoder": byte, "model": str(make_model(tokenizer=byte))}
    with pytest.raises(ConfigError, match=r"s\.jsonl:1: .* no chat template"):
        marked({"messages": TALK}, **options)
    assert marked({"prompt": "é:", "completion": " b"}, **options) == "é:[ b</s>]"


def test_a_line_that_the_template_refuses(marked):
    Path("strict.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ConfigError, match=r"s\.jsonl:1: .* fails: roles must alternate"):
        marked({"messages": TALK}, chat_template="strict.jinja")


def test_a_truncated_sample_does_not_teach_stopping_there(marked):
    assert marked({"text": "the red fox ran"}, max_length=4) == "<s>[the red fox]"


def test_a_batch_is_padded_to_its_own_longest_sample(batches, write):
    texts = ["the", "the red", "the red fox ran off", "the red fox"]
    file = write("s.jsonl", *({"text": text} for text in texts))
    short, long = batches(
        "train={steps: 2, batch_size: 2, shuffle: false}", sources={"s": {"files": file}}
    )
    assert short["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert long["attention_mask"].tolist() == [[1] * 7, [1] * 5 + [0] * 2]
    # The EOS pads here too, and is still learnt once.
    assert short["input_ids"][0, 2:].tolist() == [1, 1]
    assert short["labels"][0, 2:].tolist() == [1, -100]
