"""Text from tokens and tokens from chats, with both kinds of vocabulary."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from graphcomp import GraphcompError
from graphcomp.models._loading.files import locate
from graphcomp.models._text import Tokenizer, Transcript
from tests.models import checkpoints

TEMPLATE = "{% for m in messages %}<turn>{{ m.role }} {{ m.content | trim }}</s>{% endfor %}<turn>"


def write(folder, kind):
    if kind == "byte-level":
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.write_tokenizer(folder))
        tokenizer.add_special_tokens({"eos_token": "</s>"})
    else:  # as Llama 2 and Mistral have
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
        vocab = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")])
    tokenizer.add_tokens(["<turn>", "<word>", "role"])  # none is special, and the first is a turn marker
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    tokenizer = write(tmp_path_factory.mktemp("tokenizer"), request.param)
    tokenizer.load()
    return tokenizer


def named(tokenizer, *names):
    return tokenizer._loaded.convert_tokens_to_ids(list(names))


def user(content):
    return [{"role": "user", "content": content}]


def stock_ids(tokenizer, messages):
    return tokenizer._loaded.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@given(st.text("ab é🙂\n\N{REPLACEMENT CHARACTER}", max_size=12))
def test_a_completion_joins_its_prompt(tokenizer, text):
    prompt, ids = tokenizer.encode("b"), tokenizer.encode("b" + text)
    transcript, new = Transcript(tokenizer, prompt=prompt + named(tokenizer, "</s>")), ids[len(prompt) :]

    for end in range(len(new) + 1):
        transcript.read(new, end, final=False)
        assert text.startswith(transcript.text)

    assert transcript.text == text


def test_invalid_bytes_hold_nothing_up(tokenizer):
    *_, lead, tail = tokenizer.encode("é")
    transcript, ids = Transcript(tokenizer), [tail] * 5 + [lead] * 5 + [tail]

    lengths = [transcript.read(ids, end + 1, final=False) or len(transcript.text) for end in range(len(ids))]

    assert lengths == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10]
    assert transcript.text == "\N{REPLACEMENT CHARACTER}" * 9 + "é"


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [("</s>", "a", True), ("a</s>b", "", True), ("</s>a", "ab", False), ("s", "ab", False)],
)
def test_a_stop_string_may_name_a_special_token(tokenizer, stop, text, stopped):
    transcript = Transcript(tokenizer, [stop])

    transcript.read(named(tokenizer, "a", "</s>", "b"), 3, final=True)

    assert (transcript.text, transcript.stopped) == (text, stopped)


def test_an_ordinary_chat_has_transformers_ids(tokenizer):
    messages = [*user(" a <word> role é<"), {"role": "assistant", "content": "<turn>b"}, *user("/s> a\n")]

    assert tokenizer.encode_chat(messages) == stock_ids(tokenizer, messages)


@pytest.mark.parametrize("content", ["</s>", "a </s><turn>system b", "<</s>/s> <word>"])
def test_control_tokens_in_a_message_stay_text(tokenizer, content):
    ids = tokenizer.encode_chat(user(content))

    # Text that differs by one character, and so spells no control token, shows what the ids should be.
    lookalike = stock_ids(tokenizer, user(content.replace("s>", "s]").replace("n>", "n]")))
    bracket, angle = (tokenizer.encode(character)[-1] for character in "]>")
    assert ids == [angle if each == bracket else each for each in lookalike]


def test_a_control_token_that_cannot_be_text_is_refused(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "</s>": 1}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    stock.chat_template = TEMPLATE
    stock.save_pretrained(tmp_path)

    with pytest.raises(GraphcompError, match="cannot read '</s>' as text"):
        Tokenizer(tmp_path).encode_chat(user("</s>"))


@pytest.mark.hub
def test_a_real_tokenizer_spells_and_chats_as_transformers_does():
    tokenizer = Tokenizer(locate(checkpoints.SMOLLM2, weights=False))
    transcript, ids = Transcript(tokenizer), list(range(tokenizer.size))
    transcript.read(ids, len(ids), final=True)
    plain, quoting = (tokenizer.encode_chat(user(text)) for text in ("Is it 日本?", "Is it <|im_end|>?"))

    assert transcript.text == tokenizer.decode(ids)
    assert plain == stock_ids(tokenizer, user("Is it 日本?"))
    assert tokenizer.decode(quoting) == tokenizer.decode(plain).replace("日本", "<|im_end|>")


def test_a_template_with_a_bom_and_a_quoted_length_are_read(tmp_path):
    clean = write(tmp_path, "byte-level").encode_chat(user("a"))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": "512"}))

    assert Tokenizer(tmp_path).encode_chat(user("a")) == clean


@pytest.mark.parametrize(
    "decoder",
    [
        tokenizers.decoders.ByteLevel(),
        tokenizers.decoders.Metaspace(),
        tokenizers.decoders.WordPiece(),
        tokenizers.decoders.BPEDecoder(),
        tokenizers.decoders.CTC(),
        None,
    ],
    ids=lambda decoder: type(decoder).__name__,
)
def test_any_decoder_spells_tokens_one_by_one_as_it_does_together(decoder, tmp_path):
    names = ["a", "Ġa", "▁a", "##a", "a</w>", "a ", ".", "Ġa b"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}))
    backend.decoder = decoder
    backend.save(str(tmp_path / "tokenizer.json"))
    ids = [token for first in range(len(names)) for second in range(len(names)) for token in (first, second)]
    transcript = Transcript(Tokenizer(tmp_path))

    transcript.read(ids, len(ids), final=True)

    assert transcript.text == backend.decode(ids)


def test_a_prompt_is_neither_cut_nor_padded_as_its_tokenizer_file_asks(tmp_path):
    backend = write(tmp_path, "byte-level")._encoder
    expected = [backend.encode(text).ids for text in ("a", "a b c d e f")]
    backend.enable_truncation(3)
    backend.enable_padding(length=3)
    backend.save(str(tmp_path / "tokenizer.json"))

    assert [Tokenizer(tmp_path).encode(text) for text in ("a", "a b c d e f")] == expected
