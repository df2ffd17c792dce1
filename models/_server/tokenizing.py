"""`/tokenize` and `/detokenize`. They take more than the model does, so that a client can find what fits."""

from graphcomp._errors import GraphcompError
from graphcomp.models._options import flag, whole
from graphcomp.models._server.fields import Json, RequestFields, Served, listed, load
from graphcomp.models._server.messages import Conversation

_MAX_CHARACTERS, _MAX_TOKENS = 2**22, 2**20


def tokenize(body: bytes, served: Served) -> Json:
    """The ids that a generating endpoint would read."""
    fields = _fields(body, served)
    if fields.spelling("prompt", "messages") == "messages":
        chat, special_tokens = Conversation.take(fields, served), False
        whole("The number of characters", len(chat.text()), 0, _MAX_CHARACTERS)
        text = chat.prompt(served)
    else:
        text = fields.need("prompt")
        special_tokens = flag("add_special_tokens", fields.take("add_special_tokens", True))
    fields.finish()
    if not isinstance(text, str):
        raise GraphcompError(f"prompt must be a string, got {text!r:.60}.")
    whole("The number of characters", len(text), 0, _MAX_CHARACTERS)
    ids = served.reader.tokenizer.encode(text, special_tokens=special_tokens)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.reader.max_length}


def detokenize(body: bytes, served: Served) -> Json:
    fields, reader = _fields(body, served), served.reader
    ids = listed("tokens", fields.need("tokens"), int)
    fields.finish()
    whole("The number of tokens", len(ids), 0, _MAX_TOKENS)
    for each in (min(ids, default=0), max(ids, default=0)):
        whole("A token id in this model's vocabulary", each, 0, reader.vocab_size - 1)
    reader.tokenizer.load()
    return {"prompt": reader.tokenizer.decode(ids, special_tokens=True)}


def _fields(body: bytes, served: Served) -> RequestFields:
    fields = RequestFields(load(body), "The request")
    served.check_name(fields.take("model", served.name))
    return fields
