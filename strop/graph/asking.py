"""A model node's call, through the Anthropic SDK."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from strop.core.agent.graphs.replies import read_reply
from strop.core.agent.graphs.spec import Node
from strop.core.values import Json

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic


class ReplyError(Exception):
    """The model answered, but not with anything that the graph can use."""


class Asker:
    """The model calls of one run. A client belongs to one event loop, so runs do not share one."""

    def __init__(self) -> None:
        self._client: AsyncAnthropic | None = None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def ask(self, node: Node, model: str, system: str, prompt: str, spent: Callable[[int], None]) -> Json:
        """`spent` is told of every reply's tokens, since a reply that is of no use is billed too."""
        import anthropic  # It takes a second, which a graph of tools need not pay.

        parts = [system]
        if node.memory:
            parts.append("Notes to keep in mind:\n" + "\n".join(f"- {note}" for note in node.memory))
        request: dict[str, Any] = {"model": model, "max_tokens": node.max_tokens}
        if node.reply_schema:
            schema = anthropic.transform_schema(node.reply_schema)
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
            parts.append(f"Reply with JSON only, to this schema:\n{json.dumps(node.reply_schema)}")
        elif node.gives_json:
            parts.append("Reply with JSON only.")
        if any(parts):
            request["system"] = "\n\n".join(filter(None, parts))
        request["messages"] = [{"role": "user", "content": prompt}]

        self._client = client = self._client or anthropic.AsyncAnthropic()
        text = await _reply(client, request, spent)
        if not node.gives_json:
            return text
        try:
            return read_reply(text, node.reply_schema)
        except ValueError as error:
            request["messages"] += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": f"That cannot be used: {error}. Send the whole reply again, as JSON only."},
            ]
        try:
            return read_reply(await _reply(client, request, spent), node.reply_schema)
        except ValueError as error:
            raise ReplyError(f"even after one repair, {error}") from None


async def _reply(client: "AsyncAnthropic", request: dict[str, Any], spent: Callable[[int], None]) -> str:
    async with client.messages.stream(**request) as stream:
        message = await stream.get_final_message()
    usage = message.usage
    cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
    spent(usage.input_tokens + cached + usage.output_tokens)
    if message.stop_reason != "end_turn":
        raise ReplyError(f"the reply is not whole: {message.stop_reason or 'the stream ended early'}")
    text = "".join(block.text for block in message.content if block.type == "text").strip()
    if not text:
        raise ReplyError("the reply is empty")
    return text
