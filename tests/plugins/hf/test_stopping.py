"""The saved model, loaded as a user would load it, ends each answer by itself."""

from pathlib import Path

import pytest
import transformers

from hookloop._cli.main import main

TALK = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["one", "fox", "old", "dog"], strict=True)
]
PLAIN = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LORA = {"r": 16, "alpha": 16, "modules_to_save": ["lm_head"]}
OTHER_EOS = 200  # a byte that no sample has


def answer(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if isinstance(prompt, str):
        given = tokenizer(prompt, return_tensors="pt")
    else:
        given = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    written = model.generate(**given, max_new_tokens=12)[0, given["input_ids"].shape[1] :]
    return tokenizer.decode(written)


@pytest.fixture
def learn(tune, make_model, write):
    """Learns a sample by heart. The model's EOS is neither the tokenizer's nor the template's."""

    def learn(sample, **options):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
        model = str(make_model(eos_token_id=OTHER_EOS, **sizes))
        sources = {"s": {"files": write("s.jsonl", sample)}}
        overrides = "train.steps=40", "train.clip_norm=1", "plugins.checkpoint={}"
        tune(*overrides, model=model, sources=sources, **options)
        return "runs/run/hf"

    return learn


def test_a_whole_model_stops_at_the_templates_closing_token(learn):
    result = learn({"messages": TALK})
    assert main(["export-hf", "runs/run", "exported"]) == 0
    for folder in result, "exported":
        assert [answer(folder, TALK[:n]) for n in (1, 3)] == ["fox<|end|>", "dog<|end|>"]


def test_adapters_stop_at_their_bases_token(learn, tokenizer):
    result, eos = learn({"messages": TALK}, lora=LORA), tokenizer.decode(OTHER_EOS)
    assert [answer(result, TALK[:n]) for n in (1, 3)] == [f"fox<|end|>{eos}", f"dog<|end|>{eos}"]
    assert main(["export-hf", "runs/run", "merged", "--merge"]) == 0
    assert answer("merged", TALK[:1]) == "fox<|end|>"


def test_a_model_stops_after_each_turn_of_a_plain_template(learn):
    Path("plain.jinja").write_text(PLAIN)
    result = learn({"messages": TALK}, chat_template="plain.jinja")
    assert [answer(result, TALK[:n]) for n in (1, 3)] == [" fox\n</s>", " dog\n</s>"]


@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
def test_a_completion_stops_where_the_tokenizers_eos_is_not_the_models(learn, tokenizer, lora):
    result = learn({"prompt": "the red", "completion": " fox ran"}, lora=lora)
    assert answer(result, "the red") == " fox ran" + (
        tokenizer.decode(OTHER_EOS) if lora else "</s>"
    )
