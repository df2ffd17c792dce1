"""The real command: two processes, a socket, and signals."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.models.checkpoints import SMOLLM2
from tests.server import servers
from tests.server.servers import EAGER

LONG = {"text": "a", "sampling_params": {"max_new_tokens": 500, "ignore_eos": True}, "stream": True}
TOPICS = ["the sea", "a cat", "Python's lists", "the old town by the river", "tea", "π", "日本", "rain"]
OPENINGS = ["A fact about", "def test():  #", "Tell me of", "I like"]


def engine_process(front_end):
    [child] = [
        each for each in psutil.Process(front_end.pid).children() if "spawn_main" in str(each.cmdline())
    ]
    return child


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.hub
def test_openai_clients_get_their_solo_results_and_ctrl_c_drains():
    prompts = [f"{opening} {topic}" for opening in OPENINGS for topic in TOPICS]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with servers.command(SMOLLM2, *EAGER, "--dtype", "float32", "--api-key", "secret") as (process, server):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0)
        greedy = {"model": client.models.list().data[0].id, "temperature": 0}

        def whole(prompt):
            return client.completions.create(prompt=prompt, max_tokens=4, **greedy).choices[0].text

        def streamed(prompt):
            chunks = client.completions.create(prompt=prompt, max_tokens=4, stream=True, **greedy)
            return "".join(chunk.choices[0].text for chunk in chunks)

        with ThreadPoolExecutor(32) as pool:
            together = list(pool.map(streamed, prompts))
        assert together == [whole(prompt) for prompt in prompts]
        assert len(set(together)) > 16
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()

        child = engine_process(process)
        answer = client.chat.completions.create(messages=question, stream=True, **greedy)
        os.killpg(process.pid, signal.SIGINT)
        choices = [chunk.choices[0] for chunk in answer]

        assert "Paris" in "".join(choice.delta.content for choice in choices)
        assert choices[-1].finish_reason == "stop"
        assert process.wait(servers.PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()
        assert has_ended(child)


@pytest.mark.slow
def test_when_the_engine_dies_clients_are_told_and_the_server_exits(tiny):
    with servers.command(tiny, *EAGER) as (process, server):
        child = engine_process(process)
        streaming = server.send("/generate", LONG).getresponse()

        child.kill()

        assert servers.events(streaming)[-1]["error"]["code"] == "service_unavailable"
        assert process.wait(servers.PATIENCE) == 1
        assert process.stderr.read().endswith("The Engine's process has ended, so the server stops too.\n")


@pytest.mark.slow
def test_when_the_front_end_dies_the_engine_ends(tiny):
    with servers.command(tiny, *EAGER) as (process, server):
        child = engine_process(process)
        server.send("/generate", LONG).getresponse()

        process.kill()

        servers.until(lambda: has_ended(child))


@pytest.mark.slow
def test_a_model_that_cannot_load_gets_the_engines_message(run, tiny):
    result = run("serve", tiny, "--port", 0, *EAGER, "--cache-tokens", 2**39)

    assert (result.status, result.out) == (1, "")
    assert "Too little memory" in result.err


def test_a_busy_port_and_an_empty_key_are_refused_before_loading(run, tiny, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = run("serve", tiny, "--port", taken.getsockname()[1])
    monkeypatch.setenv("GRAPHCOMP_API_KEY", "")
    keyless = run("serve", tiny, "--port", 0)

    assert busy.status == keyless.status == 1
    assert busy.err.startswith("Error: Cannot listen")
    assert keyless.err.startswith("Error: The API key")
