import pytest

from infer import Model


@pytest.fixture
def chat(ask, spy):
    """Types lines to a model that always answers `xx`. Gives the result, and the contents of the last prompt."""
    chats = spy(Model, "stream")

    def chat(lines, *flags):
        result = ask("--logit-bias", "87=1000", "--max-tokens", 2, *flags, typed="\n".join(lines) + "\n")
        assert result.status == 0, result.err
        prompt = chats[-1][1]
        return result, None if isinstance(prompt, str) else [message["content"] for message in prompt]

    return chat


def test_the_model_sees_the_history_and_blank_lines_are_passed_over(chat):
    result, contents = chat(["one", "  ", "two"], "--system", "Be brief.")
    assert contents == ["Be brief.", "one", "xx", "two"]
    assert result.out == "xx\nxx\n" and result.err.count("[prefill") == 2


def test_a_full_context_forgets_the_oldest_exchanges_but_not_the_system_message(chat):
    result, contents = chat("abcdef", "--system", "S", "--context", 64)
    assert contents[0] == "S" and contents[-3:] == ["e", "xx", "f"] and "a" not in contents
    assert result.out == "xx\n" * 6 and "forgets the oldest" in result.err


def test_a_message_that_is_too_long_costs_no_history(chat):
    result, contents = chat(["one", "long " * 100, "two"], "--context", 64)
    assert contents == ["one", "xx", "two"]
    assert "error: the prompt has" in result.err


def test_a_raw_chat_uses_no_template(chat):
    result, contents = chat(["one", "two"], "--raw")
    assert (result.out, contents) == ("xx\nxx\n", None)
