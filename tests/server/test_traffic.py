"""Clients that leave, queue, lag or meet a failure."""

import contextlib
import json
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphcomp.models._engine.settings import Settings
from graphcomp.models._server import app, formats, run, wire, worker
from graphcomp.models._server.link import PromptOutput
from graphcomp.models._text import Tokenizer, Transcript
from tests.server import servers

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def stalled(engine, monkeypatch):
    """While this is set, steps do nothing. The Engine still takes and cancels requests."""
    stalled, step = threading.Event(), engine._scheduler.step
    monkeypatch.setattr(
        engine._scheduler, "step", lambda: time.sleep(0.005) or ([] if stalled.is_set() else step())
    )
    return stalled


def wait_for_requests(server, count):
    servers.until(lambda: server.ask("/stats")[1]["requests"] == count)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(stream, server, engine, stalled):
    connection = server.send("/v1/completions", LONG | {"stream": stream})
    servers.until(lambda: any(len(request.token_ids) > 5 for request in engine._scheduler._running))
    stalled.set()
    assert not server.is_idle()

    connection.close()

    servers.until(server.is_idle)


def test_a_batch_is_tokenised_no_further_once_its_client_has_left(server, monkeypatch):
    read, answered, prepare = [], threading.Event(), app.Answer._prepare

    async def watched(answer):
        try:
            return await prepare(answer)
        finally:
            answered.set()

    def encode(tokenizer, text, **options):
        read.append(text)
        answered.wait(servers.PATIENCE)
        return [1]

    monkeypatch.setattr(app.Answer, "_prepare", watched)
    monkeypatch.setattr(Tokenizer, "encode", encode)
    monkeypatch.setattr(formats, "_TURN_SECONDS", -1)
    with contextlib.closing(server.send("/v1/completions", {"prompt": ["a"] * 16})):
        servers.until(lambda: read)
    servers.until(answered.is_set)

    assert server.ask("/v1/completions", {"prompt": "b", "max_tokens": 1})[0] == 200
    assert read == ["a", "b"]


def test_requests_that_outlast_the_drain_are_told_so(solo, tiny, monkeypatch, capfd):
    step = solo._scheduler.step

    def one_token_each():
        time.sleep(0.005)
        return [] if any(request.token_ids for request in solo._scheduler._running) else step()

    monkeypatch.setattr(run, "DRAIN_SECONDS", 0)
    monkeypatch.setattr(solo._scheduler, "step", one_token_each)
    with servers.around(solo, tiny) as server:
        streaming = server.send("/v1/completions", LONG | {"stream": True}).getresponse()
        uploading = server.send("/v1/completions", b"{", {"content-length": "100"})
        waiting = server.send("/v1/completions", LONG)
        wait_for_requests(server, 2)

    responses = [uploading.getresponse(), waiting.getresponse()]
    assert [each.status for each in responses] == [503, 503]
    for reply in (servers.events(streaming)[-1], *map(json.load, responses)):
        assert "shut down" in reply["error"]["message"]
    assert "Traceback" not in capfd.readouterr().err


def test_a_full_queue_gets_429_until_there_is_room(server, stalled):
    stalled.set()
    with contextlib.closing(server.send("/v1/completions", LONG | {"prompt": ["a"] * 16})):
        wait_for_requests(server, 16)
        status, reply = server.ask("/v1/completions", {"prompt": "a"})
        assert server.ask("/v1/completions", {"prompt": "x" * 600})[0] == 429  # it was not tokenised
    wait_for_requests(server, 0)
    stalled.clear()

    assert status == 429
    assert "--max-requests is 16" in reply["error"]["message"]
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, engine, stalled, monkeypatch):
    def fail(*args):
        raise RuntimeError("the kernel broke")

    streaming = server.send("/v1/completions", LONG | {"stream": True}).getresponse()
    waiting = server.send("/v1/completions", LONG)
    wait_for_requests(server, 2)
    with monkeypatch.context() as patch:
        patch.setattr(engine._scheduler, "_launch", fail)
        last, whole = servers.events(streaming)[-1], waiting.getresponse()
        never_started = server.ask("/v1/completions", LONG | {"stream": True})

    assert whole.status == never_started[0] == 500
    for reply in (last, json.load(whole), never_started[1]):
        assert "the kernel broke" in reply["error"]["message"]
    assert server.is_idle()
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200


def test_nan_logits_fail_their_own_request_alone(server, engine, solo, stalled, monkeypatch):
    embedding, [expected] = engine.model.body.embedding, solo.generate([[1]], max_new_tokens=16)
    spoiled = embedding.weight.clone()
    spoiled[263] = float("nan")
    monkeypatch.setattr(embedding.weight, "data", spoiled)
    stalled.set()  # so that they share a step
    bad, good = (server.send("/v1/completions", {"prompt": [each], "temperature": 0}) for each in (263, 1))
    wait_for_requests(server, 2)
    stalled.clear()

    failure = bad.getresponse()

    assert failure.status == 500
    assert "NaN" in json.load(failure)["error"]["message"]
    assert json.load(good.getresponse())["choices"][0]["text"] == expected.text
    servers.until(server.is_idle)


def test_a_step_may_give_a_request_several_tokens(server, engine, solo, monkeypatch):
    step = engine._scheduler.step
    monkeypatch.setattr(engine._scheduler, "step", lambda: list({*step(), *step(), *step()}))
    [expected] = solo.generate(["a"], max_new_tokens=10)

    last = server.stream("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 10}})[-1]

    assert (last["text"], last["output_ids"]) == (expected.text, expected.token_ids)


def test_the_engine_does_not_wait_for_a_front_end_that_reads_nothing(solo):
    [expected] = solo.generate([[1]], max_new_tokens=100, ignore_eos=True)
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the least there is
    driver = worker.Worker(solo, theirs)
    thread = threading.Thread(target=driver.run, daemon=True)
    with ours, theirs:
        thread.start()
        prompts = [([key], [1]) for key in range(8)]
        ours.sendall(wire.pack("submit", prompts, Settings(max_new_tokens=100, ignore_eos=True)))
        servers.until(lambda: len(driver._unsent) > 1000 and not solo._scheduler.busy)

        received, tokens = bytearray(), []
        while len(tokens) < 100:
            received += ours.recv(100)
            news = [each for kind, *rest in wire.unpack(received) if kind == "tokens" for each in rest[0]]
            tokens += [token for key, ids, _ in news if key == 0 for token in ids]
        ours.close()
        thread.join()

    assert tokens == expected.token_ids


@given(st.text("aé€😀<", min_size=1), st.lists(st.integers(1, 7), min_size=1), st.sampled_from([(), ("€a",)]))
def test_text_never_splits_a_character_however_tokens_are_grouped(solo, text, sizes, stop):
    ids, pieces = solo._tokenizer.encode(text), []
    output = PromptOutput(0, 0, 1, Transcript(solo._tokenizer, stop))

    while not output.finish_reason:
        output.token_ids = ids[: len(output.token_ids) + sizes[len(pieces) % len(sizes)]]
        output.ending = "length" if output.token_ids == ids else None
        pieces.append(output.advance())

    before, found, _ = text.partition(stop[0]) if stop else (text, "", "")
    assert "".join(pieces) == before
    assert output.count == len((before + found).encode())
    assert output.finish_reason == ("stop" if found else "length")
