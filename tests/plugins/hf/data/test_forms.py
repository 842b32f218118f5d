"""The forms of a sample, and the keys that would change its meaning."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet

from hookloop import ConfigError

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SHARED = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
ALPACA = {"instruction": "Q", "output": "A"}
PAIR = {"prompt": "Q", "completion": "A"}
ASKED = "<|start|>user:Q</s><|start|>assistant:«A</s>»"
SYSTEM = "<|start|>system:S</s>"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": SHARED, "id": "7", "source": "web", "score": 3}, ASKED),
        (
            {"conversations": [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "A"}]},
            ASKED,
        ),
        ({"conversations": [{"from": "system", "value": "S"}, *SHARED]}, SYSTEM + ASKED),
        ({"conversations": SHARED, "system": "S", "tools": "[]"}, SYSTEM + ASKED),
        ({"conversation": CHAT}, ASKED),
        ({"conversations": [{"role": "human", "value": "Q"}, CHAT[1] | {"role": "gpt"}]}, ASKED),
        ({"messages": SHARED}, ASKED),
        ({"messages": json.dumps(CHAT)}, ASKED),
        ({"messages": CHAT, "System": "S"}, SYSTEM + ASKED),
        ({"messages": [{"role": "system", "content": "S"}, *CHAT], "system": "S"}, SYSTEM + ASKED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "system_prompt": "S"}, SYSTEM + ASKED),
        ({"messages": CHAT, "prompt": "Q", "chosen": CHAT, "conversations": SHARED}, ASKED),
        ({"messages": CHAT, "text": "User: Q\nAssistant: A", "weight": 1, "images": []}, ASKED),
        (ALPACA, ASKED),
        (ALPACA | {"input": "", "system": "", "history": []}, ASKED),
        (ALPACA | {"input": " \n"}, ASKED),
        (ALPACA | {"input": float("nan")}, ASKED),
        (ALPACA | {"input": "I"}, ASKED.replace("Q", "Q\n\nI")),
        (ALPACA | {"system": "S", "history": [["Q", "A"]]}, SYSTEM + ASKED * 2),
        (
            {"conversations": [SHARED[0], SHARED[1] | {"weight": 0}, *SHARED]},
            "<|start|>user:Q</s><|start|>assistant:A</s>" + ASKED,
        ),
    ],
)
def test_a_form_is_recognised_without_a_word(read, write, warned, row, expected):
    assert (read(write("data", row)), warned()) == ([expected], [])


def test_sharegpts_tool_calls_are_openais(read, write):
    call, schema = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    turns = [{"from": "function_call", "value": json.dumps(call)}]
    turns += [{"from": "observation", "value": "2"}]
    messages = [{"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
    messages += [{"role": "tool", "content": "2"}]
    shared, plain = read(
        write(
            "data",
            {"conversations": [SHARED[0], *turns, SHARED[1]], "tools": json.dumps([schema])},
            {
                "messages": [CHAT[0], *messages, CHAT[1]],
                "tools": [{"type": "function", "function": schema}],
            },
        )
    )
    assert shared == plain
    assert '«f{"x": 1}</s>»' in shared


@pytest.mark.parametrize(
    ("more", "ids", "labels"),
    [
        ({}, [5, 6, 7, 8], [-100, 6, 7, 8]),
        ({"labels": [-100, -100, 7, 8]}, [5, 6, 7, 8], [-100, -100, 7, 8]),
        ({"completion_mask": [0, 0, 1, 1]}, [5, 6, 7, 8], [-100, -100, 7, 8]),
        (
            {"completion_mask": [0, 0, 1, 1], "assistant_masks": [False, True, True, False]},
            [5, 6, 7, 8],
            [-100, -100, 7, -100],
        ),
        ({"attention_mask": [0, 1, 1, 0], "labels": [5, 6, 7, 8]}, [6, 7], [-100, 7]),
        ({"position_ids": [0, 1, 2, 3]}, [5, 6, 7, 8], [-100, 6, 7, 8]),
    ],
)
def test_ready_tokens_get_nothing_added(corpus, write, warned, more, ids, labels):
    file = write("data", {"input_ids": [5, 6, 7, 8], **more})
    _, sample = corpus(files=file).dataset("train")[0]
    assert (sample.ids, sample.labels, warned()) == (ids, labels, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, '"labels" has 1 values'),
        ({"input_ids": [[5, 6]]}, "a flat list of whole numbers"),
        ({"input_ids": [5, -100]}, "is no token"),
        ({"input_ids": []}, "has no tokens"),
        ({"input_ids": [5, 99_999]}, "99999"),
        ({"input_ids": [5, 6], "loss_mask": [1, 0.5]}, "only 0 and 1, not 0.5"),
        ({"instruction": "Q", "output": 4}, '"output" must be text'),
        (ALPACA | {"history": ["Q", "A"]}, '"history" must be like'),
        ({"conversations": [{"from": "narrator", "value": "Q"}, SHARED[1]]}, "narrator"),
        ({"conversations": [{"from": "function_call", "value": "f()"}]}, "must be JSON like"),
        ({"q": "Q", "a": "A"}, "columns: {instruction: QUESTION, output: ANSWER}"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "must be an object"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "columns: {completion: chosen}"),
    ],
)
def test_a_sample_that_cannot_be_right(read, write, row, message):
    with pytest.raises(ConfigError, match=r"^data:1: ") as caught:
        read(write("data", row))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("row", "key", "value"),
    [
        ({"text": "T"}, "label", 0),
        (PAIR, "label", False),
        (PAIR, "system", "S"),
        (PAIR, "history", [["B", "C"]]),
        (PAIR, "tools", [{"name": "f"}]),
        (PAIR, "text", "T"),
        (PAIR, "chat_template_kwargs", {"brief": True}),
        (ALPACA, "context", "C"),
        ({"messages": CHAT}, "rejected", "B"),
        ({"messages": CHAT}, "weight", 0),
        ({"messages": CHAT}, "images", ["a.png"]),
        ({"messages": CHAT}, "input_ids", [5, 6]),
        ({"messages": [{"role": "system", "content": "S"}, *CHAT]}, "system", "R"),
        ({"input_ids": [5, 6]}, "seq_lengths", [1, 1]),
    ],
)
def test_an_unused_key_is_spoken_of_once_and_its_fix_works(read, write, warned, row, key, value):
    file = write("data", row, *[row | {key: value}] * 99)
    samples = read(file)
    [warning] = warned()
    assert warning.startswith("s (train): in 99 of 100 samples, first at data:2: ")
    assert f"`columns: {{{key}: null}}`" in warning
    assert read(file, columns={key: None}) == samples == samples[:1] * 100
    assert len(warned()) == 1


def test_alpaca_with_its_text_trains_as_it_always_has_until_a_form_is_chosen(read, write, warned):
    file = write("data", ALPACA | {"input": "I", "text": "Below: Q I A"})
    assert read(file) == ["<s>«Below: Q I A</s>»"]
    [warning] = warned()
    assert "`columns: {instruction: instruction, output: output}`" in warning
    chosen = read(file, columns={"instruction": "instruction", "output": "output"})
    assert (chosen, len(warned())) == ([ASKED.replace("Q", "Q\n\nI")], 1)


def test_alpaca_as_it_is_published_is_a_chat(read, warned):
    rows = [ALPACA | {"input": "I", "text": "Below: Q ### I ### A"}]
    parquet.write_table(pa.Table.from_pylist(rows), "data")
    assert (read("data"), warned()) == ([ASKED.replace("Q", "Q\n\nI")], [])
    as_text = ["<s>«Below: Q ### I ### A</s>»"]
    assert read("data", columns={"text": "text"}) == read("data", template=None) == as_text


def test_a_system_key_does_not_stop_a_template_that_refuses_one(read, write, warned):
    template = (
        "{% for m in messages %}"
        "{{ raise_exception('no') if m.role not in ('user', 'assistant') else '' }}"
        "<|start|>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    )
    assert read(write("data", {"messages": CHAT, "system": "S"}), template=template) == [ASKED]
    [warning] = warned()
    assert "the chat template refuses a system message" in warning


def test_messages_that_are_text_in_prompt_and_completion(read, write, warned):
    read(write("data", {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}))
    assert "look like messages" in warned()[0]


def test_columns_are_mapped(read, write, warned):
    file = write("data", {"text": "Q", "label": "A", "rules": "S"})
    columns = {"instruction": "text", "output": "label", "system": "rules"}
    assert read(file, columns=columns) == [SYSTEM + ASKED]
    swapped = {"prompt": "completion", "completion": "prompt"}
    assert (read(write("pair", PAIR), columns=swapped), warned()) == (["<s>A«Q</s>»"], [])

    read(file, columns=columns | {"system": "rule"})
    assert "no row has 'rule', which `columns` names for \"system\". Did you mean" in warned()[0]
    with pytest.raises(ConfigError, match=r"data:1: the row has no 'lable'.*mean 'label'"):
        read(file, columns=columns | {"output": "lable"})


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"Question": "Q", "Answer": "A"}, "Q"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, "Q\n\nC"),
        ({"input": "Q", "output": "A"}, "Q"),
        ({"problem": "Q", "solution": "A", "level": 2}, "Q"),
    ],
)
def test_the_columns_that_an_error_suggests_work_as_they_are(read, write, warned, row, asked):
    with pytest.raises(ConfigError) as caught:
        read(write("data", row, row))
    first, second = str(caught.value).splitlines()
    advice = yaml.safe_load(re.search("`(columns: .*?)`", first)[1])
    assert read("data", **advice) == [ASKED.replace("Q", asked)] * 2
    assert (second, warned()) == ("data:2: the same.", [])


def test_bad_rows_are_left_out_only_on_request(read, write, warned):
    unanswered = {"conversations": SHARED[:1]}
    file = write("data", *[ALPACA, unanswered] * 7)
    with pytest.raises(ConfigError, match="set `skip_bad_rows: true`"):
        read(file)
    assert read(file, skip_bad_rows=True) == [ASKED] * 7
    [warning] = warned()
    assert warning.startswith("s (train): 7 bad rows are left out, first at data:2: there is no")
    with pytest.raises(ConfigError, match="data:1: there is no"):
        read(write("data", unanswered), skip_bad_rows=True)


def test_plain_text_is_told_what_to_do(read):
    Path("book.txt").write_text("Call me Fox.\nI ran.\n")
    with pytest.raises(ConfigError, match=r"^book.txt is plain text. Write it as JSON Lines"):
        read("book.txt")


WITH_VARIABLES = (
    "{% if brief is false %}long{% endif %}{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


@pytest.mark.parametrize(
    ("more", "start", "lost"),
    [
        ({"chat_template_kwargs": {"brief": False, "other": "", "flag": False}}, "long", None),
        ({"chat_template_kwargs": '{"brief": false}', "documents": [{"text": "D"}]}, "longD", None),
        ({"chat_template_kwargs": {"role": "R"}}, "", "role"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "", "chat_template"),
        ({"chat_template_kwargs": {"add_generation_prompt": True}}, "", "add_generation_prompt"),
    ],
)
def test_the_template_gets_the_variables_that_it_reads(read, write, warned, more, start, lost):
    file = write("data", {"messages": CHAT * 2, **more})
    assert read(file, template=WITH_VARIABLES) == [start + ASKED * 2]
    assert [f'leaves out "{lost}"' in warning for warning in warned()] == [True] * bool(lost)


def test_a_function_makes_samples_and_leaves_rows_out(read, write, caplog):
    caplog.set_level("INFO", "hookloop")
    file = write("data", *({"n": n} for n in range(5, 10)))

    def convert(row):
        return {"input_ids": np.array([0, row["n"]])} if row["n"] % 2 else None

    assert read(file, convert=convert) == read(
        write("ids", *({"input_ids": [0, n]} for n in (5, 7, 9)))
    )
    assert "`convert` leaves out 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (
            lambda row: row["txt"],
            r"data:1: `convert` raised KeyError at .*test_forms\.py:\d+: 'txt'",
        ),
        (lambda row: [row], "data:1: `convert` returned a list"),
        (lambda row: {"text": Path()}, "data:1: `convert` returned what JSON cannot hold"),
        (lambda row: {"text": "\ud83e"}, "data:1: .*half of a character"),
        (lambda row: None, "returned None for every row"),
    ],
)
def test_a_function_that_goes_wrong(read, write, convert, message):
    with pytest.raises(ConfigError, match=message):
        read(write("data", {"text": "T"}), convert=convert)
