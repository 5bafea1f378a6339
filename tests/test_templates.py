"""The chat checks under the real templates that TRL ships, one of each family."""

import importlib.resources

import pytest
import texts
from harness import alarms, findings, having
from setups import chats
from texts import chat, questions, turn

trl = pytest.importorskip("trl", "1.20")
CHAT = ["rows_match_source", "format_matches_serving"]
# Each family's template, and the token that ends its turns.
FAMILIES = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "gemma3": "<end_of_turn>",
    "glm4moe": "<|user|>",
    "gptoss": "<|return|>",
    "lfm2": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "mistral": "</s>",
    "nemotron_3_nano": "<|im_end|>",
    "olmo3_instruct": "<|endoftext|>",
    "phi3": "<|end|>",
    "qwen3": "<|im_end|>",
}
QUICK = ("gemma3", "llama3_1", "qwen3")
each_family = pytest.mark.parametrize(
    "family", [pytest.param(one, marks=[pytest.mark.slow] * (one not in QUICK)) for one in FAMILIES]
)


def tokenizer(family):
    template = importlib.resources.files(trl) / "chat_templates" / f"{family}.jinja"
    return texts.tokenizer(template.read_text("utf-8"), FAMILIES.get(family, "</s>"))


def two_exchanges():
    rows = questions(16)
    return [dict(messages=chat(a) + chat(b)) for a, b in zip(rows[::2], rows[1::2], strict=True)]


def supervised(encode):
    return texts.trl("SFT", two_exchanges(), encode)


def preferences(encode):
    return texts.trl("DPO", chats.paired()[:8], encode)


def whole_conversation_as_the_answer(encode):
    def write(row, encode):
        first = chats.render(encode, chat(row)[:1], add_generation_prompt=True)
        return first, chats.render(encode, chat(row))

    return texts.causal(questions(8), write, encode)


def prompts_templated_twice(encode):
    def twice(row):
        text = chats.render(encode, row["prompt"], add_generation_prompt=True)
        return row | dict(prompt=[turn("user", text)])

    return texts.trl("DPO", list(map(twice, chats.paired()[:8])), encode)


def generation_prompt_after_the_answer(encode):
    def write(row, encode):
        opened = chats.render(encode, chat(row)[:1], add_generation_prompt=True)
        return chats.render(encode, chat(row)) + opened.rpartition(row["question"])[2]

    return chats.rendered(write, questions(8), encode)


def answers_left_out(encode):
    return chats.rendered(chats.prompt_of, questions(8), encode)


def another_familys_marks(encode):
    other = texts.CHATML.replace("im_start", "begin_role").replace("im_end", "end_role")
    return chats.rendered(
        lambda row, own: chats.render(own, chat(row), chat_template=other), questions(8), encode
    )


@each_family
@pytest.mark.parametrize("make", [supervised, preferences])
def test_sound_conversations_pass(family, make):
    found = findings(lambda: make(tokenizer(family)), CHAT)
    assert not alarms(found)
    assert "8 rows are in the format of the chat template" in found[CHAT[1]].message
    assert found[CHAT[0]].outcome == "passed"


@each_family
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (whole_conversation_as_the_answer, "repeats the prompt"),
        (prompts_templated_twice, "starts again"),
        (generation_prompt_after_the_answer, "add_generation_prompt=False"),
        (answers_left_out, "never reaches the model"),
        (another_familys_marks, "another chat template"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_planted_mistake_fails(family, make, words):
    found = findings(lambda: make(tokenizer(family)), CHAT)
    (message,) = having(found, "failed", "errored").values() or [str(alarms(found))]
    assert words in message
    assert having(found, "failed")
