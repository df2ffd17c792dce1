"""What `/v1/chat/completions` reads and writes."""

from graphcomp._errors import GraphcompError
from graphcomp.models._options import flag
from graphcomp.models._server.fields import Json, RequestFields
from graphcomp.models._server.formats import OpenAiCall
from graphcomp.models._server.link import PromptOutput
from graphcomp.models._server.logprobs import ChatLogprobs
from graphcomp.models._server.messages import Conversation
from graphcomp.models._server.tools import CallReader


class Chat(OpenAiCall):
    _prefix, _reply_object, _event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    continues = False

    def _parse_prompts(self, fields: RequestFields) -> None:
        chat, tokenizer = Conversation.take(fields, self._served), self._served.reader.tokenizer
        self._served.reader.check_size(chat.text(), "The chat")
        prompt = chat.prompt(self._served)
        parallel = flag("parallel_tool_calls", fields.take("parallel_tool_calls", True))
        logprobs, top = flag("logprobs", fields.take("logprobs", False)), fields.take("top_logprobs", 0)
        limit = fields.spelling("max_completion_tokens", "max_tokens")
        # A request holds pages for all that it may write, so the default is not the model's whole length.
        self._accept([prompt], fields, limit, self._defaults | {"max_new_tokens": 1024})
        if logprobs:
            self._ask_for_logprobs("top_logprobs", top)
        elif top != 0:
            raise GraphcompError("top_logprobs needs logprobs to be true.")
        self.special_tokens = bool(chat.tools)
        self._logprobs = [ChatLogprobs(self._served.spellings) for _ in range(self.n) if logprobs]
        self._readers = [
            CallReader(tokenizer, prompt, chat.tools, parallel=parallel) for _ in range(self.n) if chat.tools
        ]

    def first_events(self, outputs: list[PromptOutput]) -> list[Json]:
        """Clients that piece a stream together expect each choice to open in turn, with only its role."""
        logprobs: Json | None = {"content": [], "refusal": None} if self._logprobs else None
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": logprobs, "finish_reason": None}
        return [self._chunk(output, {"index": output.index, **opening}) for output in outputs]

    def _choice(self, output: PromptOutput, text: str) -> Json | None:
        index = output.index
        reason: str | None = output.finish_reason
        message: Json = {"content": text}
        if self._readers:
            last_token = output.token_ids[output.count - 1] if output.count else None
            message = self._readers[index].read(text, reason, last_token)
        if not (any(message.values()) or reason or self._logprobs):
            return None
        if calls := message.get("tool_calls"):
            reason = "tool_calls" if reason == "stop" else reason
            if self.stream:
                message["tool_calls"] = [{"index": at, **call} for at, call in enumerate(calls)]
        if not self.stream:
            message = {"role": "assistant", "content": None if calls else "", **message}
        ending = {"logprobs": self._logprobs[index].take(output) if self._logprobs else None}
        return {
            "index": index,
            "delta" if self.stream else "message": message,
            **ending,
            "finish_reason": reason,
        }
