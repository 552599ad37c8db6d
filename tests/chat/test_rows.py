import json

import pytest

from megatron_lite.chat.rows import is_conversation, read_conversation
from megatron_lite.runtime.errors import UserError
from tests.chat.chats import WEATHER, call, chat


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Add.\n\n2 2", "response": "4"},
        {"prompt": "Add.\n\n2 2", "completion": 4},
        {"prompt": "Add.\n\n2 2", "response": "4", "conversation": "thread-7", "messages": 0},
        {"question": "Add.\n\n2 2", "answer": "4"},
        {"input": "Add.\n\n2 2", "output": "4"},
        {"instruction": "Add.", "input": "2 2", "output": "4", "text": "ignored"},
        {"instruction": "Add.\n\n2 2", "input": "", "output": "4"},
        {"instruction": "Add.", "context": "2 2", "response": "4"},
        {
            "conversations": [
                {"from": "human", "value": "Add.\n\n2 2"},
                {"from": "gpt", "value": "4"},
            ]
        },
        {"messages": json.dumps(chat("Add.\n\n2 2", "4")["messages"]), "tools": None},
        chat([{"type": "text", "text": "Add.\n\n"}, {"type": "text", "text": "2 2"}], "4"),
        {
            "prompt": [{"role": "User", "content": "Add.\n\n2 2"}],
            "completion": [{"role": "assistant", "content": "4", "tool_calls": None}],
        },
    ],
)
def test_every_form_gives_the_same_conversation(row):
    conversation = read_conversation(row)
    assert conversation.messages == chat("Add.\n\n2 2", "4")["messages"]
    assert (conversation.trained, conversation.tools) == ([1], [])


def test_sharegpt_tools_become_openai_tools():
    row = {
        "system": "Be brief.",
        "tools": json.dumps([WEATHER["function"]]),
        "conversations": [
            {"from": "human", "value": "Oslo?"},
            {
                "from": "function_call",
                "value": '{"name": "weather", "arguments": {"city": "Oslo"}}',
            },
            {"from": "observation", "value": {"degrees": 3}},
        ],
    }
    conversation = read_conversation(row)
    assert conversation.tools == [WEATHER]
    assert conversation.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo?"},
        call(city="Oslo") | {"content": ""},
        {"role": "tool", "content": '{"degrees": 3}'},
    ]
    assert conversation.trained == [2]


def test_context_turns_empty_turns_and_turns_of_weight_zero_are_not_trained():
    row = chat("a", "b", "c", " ", "e", "f", "g", "h")
    row["messages"][5]["weight"] = 0
    assert read_conversation(row).trained == [1, 7]
    split = {"prompt": row["messages"][:7], "completion": row["messages"][7:]}
    assert read_conversation(split).trained == [7]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "x"}, "keys body"),
        ({"messages": ["hello"]}, "texts without roles"),
        ({"messages": ['{"role": ']}, "not valid JSON"),
        ({"messages": "[" * 600 + "]" * 600}, "nested"),
        ({"messages": [3]}, "list of objects"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "needs a role"),
        ({"messages": [{"role": "user", "text": "x"}]}, "under the key content"),
        (chat([{"type": "image", "url": "x"}], "A cat."), "Only parts like"),
        ({"prompt": "x", "response": {"a": 1}}, "response must be text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"arguments": {}}]}]}, "has no name"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{a"}]}]},
            "arguments holds",
        ),
    ],
)
def test_bad_rows_say_what_is_wrong(row, message):
    with pytest.raises(UserError, match=message):
        read_conversation(row)


def test_pretraining_rows_with_such_keys_are_not_conversations():
    assert not is_conversation({"text": "An essay.", "prompt": "Write an essay."})
    assert not is_conversation({"text": "A thread.", "messages": 12})
    assert not is_conversation({"text": "A line.", "conversation": "thread-7"})
    assert not is_conversation({"text": "A vote.", "chosen": 3, "rejected": 1})


@pytest.mark.parametrize("history", [[["1?", "1."]], chat("1?", "1.")["messages"]])
def test_earlier_turns_in_history_are_seen(history):
    row = {"instruction": "2?", "output": "2.", "history": history}
    conversation = read_conversation(row)
    assert conversation.messages == chat("1?", "1.")["messages"] + chat("2?", "2.")["messages"]
    assert conversation.trained == [3]
    with pytest.raises(UserError, match="history must hold"):
        read_conversation(row | {"history": ["1?"]})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2 + 2?", "response": "4"},
        {"prompt": "2 + 2?", "response": None},
        chat("2 + 2?", "4"),
        {"messages": [{"role": "user", "content": "Oslo?"}, call(city="Oslo")]},
    ],
)
def test_an_index_column_without_a_name_stands_in_for_no_missing_field(row):
    indexed = row | {"": 17}
    if "messages" in row:
        indexed["messages"] = [message | {"": 17} for message in row["messages"]]
    assert read_conversation(indexed) == read_conversation(row)
