"""The loss falls on what the assistant says, and on nothing else."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from snugfit.data.records import Completion, Conversation, Passage, Turn
from snugfit.recipes.models.sequences import Encoder
from snugfit.recipes.models.templates import PLAIN_TEMPLATE, ChatError
from support.tiny_models import CHATML, tokenizer

# The system's words move into the first question, and turns are trimmed.
MERGING = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content if loop.first and messages[0].role == 'system' else '' }}"
    "{{ m.content | trim }} [/INST]{% else %}{{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
)
CLOSING = CHATML + "{% if not add_generation_prompt %}<|start|>done{% endif %}"

_TEXTS = st.lists(
    st.sampled_from(["fig", " axe", "assistant", "\n", "é", "猫", "[/INST]"]), min_size=1
)
_SAID = _TEXTS.map(lambda parts: f"a{''.join(parts[:5])}z")


def chat(*contents):
    return Conversation(tuple(map(Turn, itertools.cycle(("user", "assistant")), contents)))


def learned(encoder, encoded):
    runs = itertools.groupby(zip(encoded.ids, encoded.learned, strict=True), lambda pair: pair[1])
    return [
        encoder._tokenizer.decode([n for n, _ in run]) for is_learned, run in runs if is_learned
    ]


@pytest.mark.parametrize("template", [CHATML, MERGING, CLOSING, PLAIN_TEMPLATE], ids=range(4))
def test_every_answer_and_its_ending(template):
    encoder = Encoder(tokenizer(template), 4096)

    @settings(max_examples=25)
    @given(st.lists(_SAID, min_size=2, max_size=6), st.booleans())
    def check(contents, has_system):
        turns = (Turn("system", contents[1]),) * has_system + chat(*contents).turns
        encoded = encoder.encode(Conversation(turns))
        assert [text.lstrip(" ") for text in learned(encoder, encoded)] == [
            f"{answer}<|end|>" for answer in contents[1::2]
        ]
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        whole = encoder._tokenizer.apply_chat_template(messages, return_dict=False)
        assert encoded.ids == whole[: len(encoded.ids)]

    check()


def test_a_template_that_refuses():
    encoder = Encoder(tokenizer("{{ raise_exception('roles must alternate') }}"), 64)
    with pytest.raises(ChatError, match="roles must alternate"):
        encoder.encode(chat("a", "b"))


@pytest.mark.parametrize("start", ["", "<|start|>"])
@pytest.mark.parametrize("end", ["", "<|end|>"])
def test_one_start_and_one_end(start, end):
    starting = tokenizer(PLAIN_TEMPLATE)
    starting.bos_token = "<|start|>"
    starting.backend_tokenizer.post_processor = TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 0)]
    )
    question, answer = f"{start}fig", f" axe{end}"
    for example in (
        Passage(question + answer),
        Completion(question, answer),
        chat(question, answer),
    ):
        ids = Encoder(starting, 64).encode(example).ids
        assert (ids[0], ids.count(0), ids[-1], ids.count(1)) == (0, 1, 1, 1)


def test_a_prompt_keeps_its_own_tokens():
    encoder = Encoder(tokenizer(), 64)
    for prompt, completion in (("Say: ", "apple"), ("Say:", " apple"), ("app", "le")):
        encoded = encoder.encode(Completion(prompt, completion))
        assert learned(encoder, encoded) == [f"{completion}<|end|>"]
        assert encoded.ids[: encoded.learned.index(True)] == encoder.prompt(prompt)


@pytest.mark.parametrize("length", [100, 100_000])
def test_truncation_leaves_an_answer(length):
    encoder = Encoder(tokenizer(), 32)
    for kind in (chat, Completion):
        long_question = encoder.encode(kind("?" * length, "fig"))
        long_answer = encoder.encode(kind("?", "!" * length))
        assert learned(encoder, long_question) == ["fig<|end|>"]
        assert set(*learned(encoder, long_answer)) == {"!"}
        for encoded in (long_question, long_answer):
            assert (len(encoded.ids), encoded.is_cut) == (32, True)


def test_a_long_text_is_learned_whole_in_pieces():
    encoder = Encoder(tokenizer(), 16)

    @settings(max_examples=40)
    @given(_TEXTS, st.integers(1, 30))
    def check(parts, repeats):
        text = "".join(parts) * repeats
        pieces = [encoded for *_, encoded in encoder.pieces(Passage(text), 0, len(text))]
        assert max(len(piece.ids) for piece in pieces) <= 16
        assert "".join(learned(encoder, piece)[0] for piece in pieces) == f"{text}<|end|>"

    check()
