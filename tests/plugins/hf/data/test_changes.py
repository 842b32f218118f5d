"""What a launch says of samples that are cut, and a resume of tokens that have changed."""

import pytest

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"


def state_of(corpus):
    corpus.dataset("train")
    return corpus.state_dict()


def test_a_resume_notices_an_edited_template(corpus, write, warned):
    file = write("data", {"messages": CHAT})
    saved = state_of(corpus(TEMPLATE, files=file))
    for template, changes in (TEMPLATE, 0), (TEMPLATE.replace(":", ": "), 1):
        resumed = corpus(template, files=file)
        state_of(resumed)
        resumed.load_state_dict(saved)
        assert ["s: the same rows give other tokens" in w for w in warned()] == [True] * changes


@pytest.mark.parametrize(
    ("row", "template", "is_corrected"),
    [
        ({"text": "T"}, TEMPLATE, False),
        ({"prompt": "Q", "completion": "A"}, TEMPLATE, False),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT]}, TEMPLATE, False),
        ({"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:]}, TEMPLATE, False),
        ({"messages": CHAT, "system": "S"}, TEMPLATE, True),
        ({"messages": [CHAT[0], CHAT[1] | {"reasoning": "R"}]}, TEMPLATE, True),
        ({"messages": [CHAT[0], CHAT[1] | {"train": False}, *CHAT]}, TEMPLATE, True),
        ({"messages": CHAT}, TEMPLATE.replace("</s>", "\n\n"), True),
    ],
)
def test_a_run_of_version_0_1_is_told_of_corrections(
    corpus, write, warned, row, template, is_corrected
):
    resumed = corpus(template, files=write("data", {"text": "T"}, row))
    resumed.load_state_dict({"checksums": state_of(resumed)["checksums"]})
    told = ["s: 1 of 2 samples tried, first at data:2, now have other" in w for w in warned()]
    assert told == [True] * is_corrected


def test_a_rare_long_sample_is_reported_at_the_launch(tune, write, warned):
    rows = [{"text": "fox " * (30 if n in (1, 502) else 1)} for n in range(1000)]
    tune(sources={"s": {"files": write("data", *rows)}}, max_length=20)
    assert "s (train): at least 2 of 1,000 samples are truncated to 20 tokens" in warned()[0]


def test_a_packed_source_counts_its_losses_in_texts(read, write, warned):
    read(write("data", *[{"text": "T", "label": 1}] * 3), pack=True)
    assert "in 3 of 3 samples" in warned()[0]
