"""OpenAI's chat completions."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Literal

from pydantic import Field

from lorakeet.api import limits
from lorakeet.api.bodies import Body, Conversation, Count, Items, NamedTool, Refusal, ToolChoice, expecting
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta
from lorakeet.api.inference.protocols.base import (
    OPENAI_NO_EFFECT,
    OPENAI_REFUSED,
    Answerer,
    Json,
    Writer,
    allowed_tools,
    new_call_id,
)
from lorakeet.api.inference.protocols.choices import ChoicesRequest, ChoicesWriter
from lorakeet.api.inference.request import GenerationRequest
from lorakeet.api.text.pieces import CallStart, Piece, Reasoning, Text


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=limits.TOOLS)


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ChatToolChoice = Annotated[
    ToolChoice | AllowedToolChoice,
    expecting('none, auto, required, {"type": "function", "function": {"name": ...}} or allowed_tools'),
]


class Chat(ChoicesRequest, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: ChatToolChoice = "auto"  # type: ignore[assignment]

    no_effect = ChoicesRequest.no_effect | OPENAI_NO_EFFECT | {"prediction", "verbosity"}
    refused = {
        **ChoicesRequest.refused,
        **OPENAI_REFUSED,
        "audio": Refusal("audio is not supported: this server writes text only"),
        "echo": Refusal("a chat's answer never repeats its last message", (False,)),
        "function_call": Refusal("this form is deprecated. Use tool_choice", ("none", "auto")),
        "functions": Refusal("this form is deprecated. Use tools", ([],)),
        "modalities": Refusal("this server writes text only", ([], ["text"])),
        "return_prompt_text": Refusal("use return_token_ids, or /tokenize, and then /detokenize", (False,)),
        "web_search_options": Refusal("this server runs no tools of its own"),
    }

    def translate(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        conversation = self.narrowed_to(Conversation)
        if isinstance(self.tool_choice, AllowedToolChoice):
            allowed = self.tool_choice.allowed_tools
            conversation.tools = allowed_tools(self.tools, {tool.function.name for tool in allowed.tools})
            conversation.tool_choice = allowed.mode
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return GenerationRequest(
            options=self.options(self.response_format.form, "response_format", max_tokens=max_tokens),
            input=conversation,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
        )

    def writer(self, answerer: Answerer) -> Writer:
        object = "chat.completion.chunk" if self.stream else "chat.completion"
        return _ChatWriter(self, answerer, id_prefix="chatcmpl-", object=object)


class _ChatWriter(ChoicesWriter):
    def _body(self, deltas: list[Delta]) -> Json | None:
        choices = []
        for delta in deltas:
            message = self._message(delta.pieces)
            if delta.prompt:  # the choice's first delta
                content = None if "tool_calls" in message else ""
                message = {"role": "assistant", "content": content, "refusal": None} | message
            if message or delta.scored or delta.token_ids or delta.finish:
                logprobs = None if self._request.logprobs is None else self._logprobs.for_chat(delta.scored)
                fields = {"delta" if self._stream else "message": message, "logprobs": logprobs}
                choices.append(self._choice(delta, fields))
        if deltas[0].prompt and deltas[0].index == 0:
            return {"choices": choices} | self._about_prompt(deltas[0])
        return {"choices": choices} if choices else None

    def _message(self, pieces: list[Piece]) -> Json:
        message: Json = {}
        for piece in pieces:
            if isinstance(piece, Text):
                message["content"] = message.get("content", "") + piece.text
            elif isinstance(piece, Reasoning):
                message["reasoning"] = message["reasoning_content"] = (
                    message.get("reasoning", "") + piece.text
                )
            elif isinstance(piece, CallStart):
                function = {"name": piece.name, "arguments": ""}
                call = {"id": new_call_id(), "type": "function", "function": function}
                index = {"index": piece.index} if self._stream else {}
                message.setdefault("tool_calls", []).append(index | call)
            elif calls := message.get("tool_calls"):
                calls[-1]["function"]["arguments"] += piece.text
            else:
                message["tool_calls"] = [{"index": piece.index, "function": {"arguments": piece.text}}]
        return message
