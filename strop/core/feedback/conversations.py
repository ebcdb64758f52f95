"""Conversations: a case is the messages up to the rated turn."""

from collections.abc import Sequence

from strop.core.values import Json, as_text, digest, texts_in

MOST_EARLIER_TURNS = 200


def is_message(value: Json) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def is_transcript(value: Json) -> bool:
    """A list of messages. Some APIs put items with no role among them, such as a function's result."""
    return isinstance(value, list) and all(isinstance(item, dict) for item in value) and any(map(is_message, value))


def said(message: dict[str, Json]) -> Json:
    """A message's text, also where that comes in blocks. A message with none stands for itself."""
    content = message.get("content")
    if content and isinstance(content, list):
        texts = [block.get("text") if isinstance(block, dict) else None for block in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    return message if content is None else content


def last_words(value: Json, role: str) -> Json:
    """What `role` said last, for a list that has no room for a conversation. Any other value stands for itself."""
    held = value.get("messages", [value]) if isinstance(value, dict) else value
    if not is_transcript(held):
        return value
    own = [each for each in held if (is_users(each) if role == "user" else each.get("role") == role)]
    for message in reversed(own):
        if words := " ".join(text for name, text in texts_in(message.get("content")) if name in ("", "text")):
            return words
    return said((own or held)[-1])


def cut(transcript: Json) -> tuple[Json, Json] | None:
    """The input and the output in a transcript that ends in the agent's answer.

    The tool calls on the way to that answer are part of the turn, and so no part of the input.
    """
    if not is_transcript(transcript) or transcript[-1].get("role") != "assistant":
        return None
    asked = [place for place, message in enumerate(transcript) if is_users(message)]
    return (transcript[: asked[-1] + 1], said(transcript[-1])) if asked else None


def is_users(message: dict[str, Json]) -> bool:
    """Anthropic's API gives a tool's result the user's role."""
    content = message.get("content")
    blocks = content if isinstance(content, list) and content else [None]
    results = all(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)
    return message.get("role") == "user" and not results


def before_answer(run_input: Json, output: Json) -> Json:
    """An application may append the answer to its list of messages before it sends the run."""
    parts = cut(run_input)
    return parts[0] if parts and output in (parts[1], run_input[-1]) else run_input


def with_history(earlier: Sequence[tuple[Json, Json]], turn: Json) -> Json:
    """The messages up to `turn`, from the input and output of each earlier run."""
    messages: list[Json] = []
    for asked, answer in earlier:
        messages = [*_continued(messages, before_answer(asked, answer)), _message("assistant", answer)]
    return _continued(messages, turn)


def with_text(messages: Json) -> Json:
    """Models' APIs refuse an object as a message's content, so a structured answer goes as JSON text."""
    return [each | {"content": as_text(each["content"])} if _is_structured(each) else each for each in messages]


def _is_structured(item: dict[str, Json]) -> bool:
    content = item.get("content")
    blocks = isinstance(content, list) and content and all(isinstance(it, dict) and "type" in it for it in content)
    return is_message(item) and content is not None and not blocks


def _continued(messages: list[Json], turn: Json) -> Json:
    return turn if is_transcript(turn) else [*messages, _message("user", turn)]


def _message(role: str, value: Json) -> Json:
    return value if is_message(value) else {"role": role, "content": value}


def opening(case_input: Json) -> str | None:
    """What every turn of a conversation shares. A system prompt may change between turns, so it is left out."""
    first = next(filter(is_users, case_input), None) if is_transcript(case_input) else None
    if first is None:
        return None
    text = said(first)
    return digest(text.strip() if isinstance(text, str) else text)
