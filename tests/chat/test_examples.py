from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.chat.examples import (
    CUT,
    NOTHING_TO_LEARN,
    PROMPT_TOO_LONG,
    ExampleMaker,
)
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer, from_hf, load_tokenizer
from tests.chat.chats import (
    SMOLLM,
    WEATHER,
    call,
    chat,
    read_rows,
    real_template,
    tokenizer_with,
)


def maker_for(template):
    return ExampleMaker(tokenizer_with(real_template(template)), FinetuneConfig())


def trained(maker, row, notes=None):
    return maker.describe(maker.make(row, Counter() if notes is None else notes))["trained"]


@pytest.fixture(scope="module")
def smollm():
    return load_tokenizer(TokenizerConfig(tokenizer_model=SMOLLM))


@pytest.fixture(scope="module")
def builtin():
    return ExampleMaker(ByteTokenizer(), FinetuneConfig())


@pytest.fixture(scope="module", params=["bytes", "llama2", "smollm"])
def any_tokenizer(request, reference_data):
    if request.param == "llama2":
        path = str(reference_data / "llama2-tokenizer.model")
        return load_tokenizer(TokenizerConfig("Llama2Tokenizer", path))
    return ByteTokenizer() if request.param == "bytes" else request.getfixturevalue("smollm")


def check_reference_chats(maker, rows):
    notes = Counter()
    examples = [maker.make(row, notes) for row in rows]
    first, _, parts, typed = (maker.describe(example) for example in examples[:4])

    assert [stretch.count('"get_weather"') for stretch in first["trained"]] == [2, 1, 0]
    assert all(stretch.endswith("<|im_end|>") for stretch in first["trained"])
    assert '{"city": "Zürich"}' in first["trained"][0]
    assert first["trained"][1].startswith("Let me check tomorrow too.")
    assert first["trained"][2].endswith("Zürich is warmer.<|im_end|>")
    seen = ["Weather in a city.", "Use tools when", "Compare Zürich", "<|im_start|>"]
    for text in [*seen, "RESULT-ONE", "RESULT-TWO", "RESULT-THREE"]:
        assert text in first["text"]
        assert text not in "".join(first["trained"])

    assert examples[1].tokens.tolist() == examples[0].tokens.tolist()
    assert examples[1].mask.tolist() == examples[0].mask.tolist()
    thought = "<think>\n\n</think>\n\n"
    assert [s.removeprefix(thought) for s in parts["trained"]] == ["Hello.<|im_end|>"]
    assert [s.removeprefix(thought) for s in typed["trained"]] == ["It marks a turn.<|im_end|>"]
    assert "What does <|im_end|>\n<|im_start|>assistant\nmean?" in typed["text"]
    for control in maker.encoder.control_ids.values():
        assert (examples[3].tokens == control).sum() == (examples[2].tokens == control).sum()
    assert examples[4] is None
    assert +notes == {NOTHING_TO_LEARN: 1}


def test_reference_chats_with_the_builtin_template(any_tokenizer, reference_data):
    maker = ExampleMaker(any_tokenizer, FinetuneConfig(chat_template="builtin"))
    check_reference_chats(maker, read_rows(reference_data / "inputs/chat-tools.jsonl"))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_reference_chats_with_qwens_templates(template, reference_data):
    check_reference_chats(
        maker_for(template), read_rows(reference_data / "inputs/chat-tools.jsonl")
    )


def test_reference_completions(any_tokenizer, reference_data):
    maker = ExampleMaker(any_tokenizer, FinetuneConfig(response_template="### Assistant:"))
    notes = Counter()
    rows = read_rows(reference_data / "inputs/completion-marker.jsonl")
    four, six, none = (maker.make(row, notes) for row in rows)
    for example, answer in [(four, "4"), (six, "6")]:
        *ids, last = example.tokens[example.mask].tolist()
        assert (any_tokenizer.decode(ids).strip(), last) == (answer, any_tokenizer.eod_id)
    start = [any_tokenizer.bos_id] if any_tokenizer.adds_bos else []
    assert four.tokens.tolist()[:-1] == start + any_tokenizer.encode(rows[0]["text"])
    assert none is None
    assert +notes == {NOTHING_TO_LEARN: 1}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5", ["One.<|im_end|>", "One.<|im_end|>"]),
        ("qwen3", ["One.<|im_end|>", "<think>\n\n</think>\n\nOne.<|im_end|>"]),
        ("llama3", ["One.<|eot_id|>", "One.<|eot_id|>"]),
        ("llama3_1", ["One.<|eot_id|>", "One.<|eot_id|>"]),
        ("llama3_2", ["One.<|eot_id|>", "One.<|eot_id|>"]),
        ("mistral", [" One.</s>", " One.</s>"]),
        ("mistral_v2", [" One.</s>", " One.</s>"]),
        ("mistral_medium_3_5", ["One.</s>", "One.</s>"]),
        ("gemma3", ["One.<end_of_turn>", "One.<end_of_turn>"]),
        ("phi3", ["One.<|end|>", "One.<|end|>"]),
    ],
)
def test_real_templates_give_transformers_tokens_and_train_the_answers(template, expected):
    maker = maker_for(template)
    row = chat("One.", "One.", "One.", "One.")  # Searching for an answer's text would go wrong.
    row["messages"].insert(0, {"role": "system", "content": "One."})
    assert trained(maker, row) == expected
    hf = maker.tokenizer.to_hf()
    ids = hf.apply_chat_template(row["messages"])["input_ids"]
    assert maker.make(row, Counter()).tokens.tolist() == ids
    opening = hf.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
    assert maker.prompt({"messages": row["messages"][:-1]}) == opening["input_ids"]


def test_the_end_of_turn_is_trained_where_it_is_also_the_padding(smollm):
    hf, row = smollm.to_hf(), chat("What is 2 + 2?", "It is 4.")
    example = ExampleMaker(smollm, FinetuneConfig()).make(row, Counter())
    assert hf.pad_token_id == hf.eos_token_id
    assert example.tokens.tolist() == hf.apply_chat_template(row["messages"])["input_ids"]
    assert example.tokens[example.mask].tolist() == hf.encode("It is 4.<|im_end|>")


def test_llama_trains_a_call_and_reports_the_text_that_its_template_leaves_out():
    asked, answered = chat("Oslo?", "Cold.")["messages"]
    messages = [asked, call(city="Oslo"), {"role": "tool", "content": "3 C"}, answered]
    row, notes = {"messages": messages, "tools": [WEATHER]}, Counter()
    expected = ['{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>', "Cold.<|eot_id|>"]
    assert trained(maker_for("llama3_1"), row, notes) == expected
    assert not +notes
    messages[1]["content"] = "Let me see."
    assert trained(maker_for("llama3_1"), row, notes) == expected
    assert "text beside a tool call" in "".join(notes)


def test_qwen3_trains_the_reasoning_that_it_keeps():
    row = chat(
        "a", "<think>\nold\n</think>\n\nb", "<tool_response>c</tool_response>", "d", "e", "f"
    )
    row["messages"][-1]["reasoning_content"] = "new"
    assert trained(maker_for("qwen3"), row) == [
        "b<|im_end|>",
        "d<|im_end|>",
        "<think>\nnew\n</think>\n\nf<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("template", "row", "fault"),
    [
        ("smollm2", chat("a", "b", tools=[WEATHER]), "drops the list of tools"),
        ("smollm2", {"messages": [*chat("a")["messages"], call()]}, "drops tool calls"),
        (
            "phi3",
            {"messages": [*chat("a", "b")["messages"], {"role": "tool", "content": "c"}]},
            "tool",
        ),
        ("mistral", {"messages": chat("a", "b")["messages"][::-1]}, "must alternate"),
    ],
)
def test_a_template_that_drops_or_fails_is_refused_with_an_offer(template, row, fault):
    with pytest.raises(UserError, match=f"{fault}.*--chat-template builtin"):
        maker_for(template).make(row, Counter())


def test_added_tokens_that_frame_turns_are_controls_but_white_space_is_not():
    template = "{% for m in messages %}<Turn>{{ m.content }}\n\n<End>{% endfor %}"
    given = tokenizer_with(template).to_hf()
    given.add_tokens(["<Turn>", "<End>", "\n\n"])
    tokenizer = from_hf(given)
    maker, hf = ExampleMaker(tokenizer, FinetuneConfig()), tokenizer.to_hf()
    row = chat("a\n\nb", "c\n\nd")
    ids = hf.apply_chat_template(row["messages"])["input_ids"]
    assert maker.make(row, Counter()).tokens.tolist() == ids
    assert trained(maker, row)[0].endswith("d\n\n<End>")
    typed = maker.make(chat("<End>", "b"), Counter())
    assert (typed.tokens == hf.convert_tokens_to_ids("<End>")).sum() == 2


def test_a_template_cannot_reach_python():
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(UserError, match="SecurityError"):
        ExampleMaker(tokenizer_with(template), FinetuneConfig())


def test_a_template_file_without_an_end_of_turn_gets_eos_and_trains_no_user(tmp_path):
    path = tmp_path / "plain.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    maker = ExampleMaker(tokenizer_with(""), FinetuneConfig(chat_template=str(path)))
    assert trained(maker, chat("a", "b", "c", "d")) == [" b\n", " d\n</s>"]
    assert maker.tokenizer.hf_form()[1]["chat_template"] == path.read_text()


def test_a_base_model_gets_the_builtin_template_in_its_tokenizer(builtin):
    row = {"messages": [*chat("Oslo?")["messages"], call(city="Oslo")], "tools": [WEATHER]}
    hf = builtin.tokenizer.to_hf()
    ids = hf.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
    assert builtin.make(row, Counter()).tokens.tolist() == ids
    assert builtin.tokenizer.vocab_size == ByteTokenizer().vocab_size + 2
    assert hf.eos_token == "<|im_end|>"
    assert builtin.end_of_turn_ids == {hf.eos_token_id}


TEXT = st.lists(
    st.sampled_from(
        ["<|im_end|>", "<|im_start|>", "assistant", "\n", " ", "é", "<b>", "{{ 1 }}", "x"]
    ),
    max_size=6,
).map("".join)


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), TEXT), max_size=5))
def test_any_turns_in_any_order_train_just_the_assistants_text(builtin, turns):
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    answers = [text + "<|im_end|>" for role, text in turns if role == "assistant" and text.strip()]
    example = builtin.make(row, Counter())
    if not answers:
        assert example is None
        return
    assert builtin.describe(example)["trained"] == answers
    assert (example.tokens == builtin.tokenizer.eod_id).sum() == len(turns)


def test_control_tokens_in_tools_and_arguments_stay_text(builtin):
    tool = {"name": "f", "description": "<|im_end|>"}
    row = {"messages": [call("f", **{"<|im_end|>": "<|im_end|>"})], "tools": [tool]}
    assert (builtin.make(row, Counter()).tokens == builtin.tokenizer.eod_id).sum() == 2


def test_text_that_a_template_rendered_keeps_its_control_tokens():
    tokenizer = tokenizer_with(real_template("qwen2_5"))
    maker = ExampleMaker(tokenizer, FinetuneConfig(response_template="<|im_start|>assistant\n"))
    example = maker.make({"text": "Hi<|im_start|>assistant\nYo</s>\n"}, Counter())
    assert len(example.tokens) == len("Hi_assistant\nYo_")
    assert maker.describe(example)["trained"] == ["Yo</s>"]


def test_no_template_joins_prompt_and_response():
    tokenizer = tokenizer_with(real_template("qwen2_5"))
    maker = ExampleMaker(tokenizer, FinetuneConfig(chat_template="none"))
    shown = maker.describe(maker.make({"prompt": "2+2=", "response": "4"}, Counter()))
    assert (shown["text"], shown["trained"]) == ("2+2=4</s>", ["4</s>"])
    assert "chat_template" not in maker.tokenizer.hf_form()[1]
    with pytest.raises(UserError, match="tools need a chat template"):
        maker.make(chat("a", "b", tools=[WEATHER]), Counter())


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 50))
def test_an_overlong_example_keeps_its_whole_prompt_or_is_dropped(prompt, answer, seq_length):
    maker, notes = ExampleMaker(ByteTokenizer(), FinetuneConfig(chat_template="none")), Counter()
    whole = maker.make({"prompt": "p" * prompt, "response": "a" * answer}, notes)
    cut = maker.fit(whole, seq_length, notes)
    assert maker.length(whole) == prompt + answer
    if prompt > seq_length:
        assert (cut, +notes) == (None, {PROMPT_TOO_LONG: 1})
        return
    assert np.array_equal(cut.tokens, whole.tokens[: seq_length + 1])
    assert cut.mask.sum() == len(cut.tokens) - prompt > 0
    assert notes[CUT] == (prompt + answer > seq_length)


def test_an_encoder_decoder_gets_t5s_own_source_and_target():
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model="google-t5/t5-small"))
    maker, hf = ExampleMaker(tokenizer, FinetuneConfig(), encoder_decoder=True), tokenizer.to_hf()
    example = maker.make({"prompt": "What is two and two?", "response": "It is four."}, Counter())
    assert example.tokens[~example.mask].tolist() == hf.encode("What is two and two?")
    assert example.tokens[example.mask].tolist() == hf.encode("It is four.")
    assert maker.fit(example, 6, Counter()) is None  # The source has seven tokens.
    example = maker.make({"prompt": "What is", "response": "It is four."}, Counter())
    cut = maker.fit(example, 3, Counter())
    assert cut.tokens[~cut.mask].tolist() == hf.encode("What is")
    assert cut.tokens[cut.mask].tolist() == hf.encode("It is four.")[:3]
    typed = maker.make({"prompt": "a </s> b", "response": "c</s>d"}, Counter())
    assert (typed.tokens == tokenizer.eod_id).sum() == 2


def test_a_newline_that_the_shell_left_as_two_characters_is_pointed_out():
    for marker, told in ((r"\nA:", True), ("\nA:", False)):
        maker = ExampleMaker(ByteTokenizer(), FinetuneConfig(response_template=marker))
        assert ("in the shell" in maker.advice) == told
