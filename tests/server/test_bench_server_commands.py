"""The two benchmark clients, against a mock with known delays and against the real server."""

import asyncio
import contextlib
import json
import multiprocessing
import random
import socket
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from graphcomp._cli.bench import clients, measure, server_latency, serving, workloads
from tests.server import servers

FIRST, GAP = 0.2, 0.05


class Mock:
    """Sends an empty event at once, a letter after FIRST, and one more letter each GAP.

    `clock` is the one that the client reads. It moves only by those delays, and only once the client has
    read all that came before, so one request at a time sees exactly them, however busy the machine is.
    """

    def __init__(self):
        self.clock, self.bodies, self.keys, self.faults = 0.0, [], set(), {}
        self.sent = self.taken = self.active = self.most_active = 0
        self.in_step = False

    async def wait(self, seconds):
        await asyncio.sleep(0.001)
        while self.in_step and self.taken < self.sent:
            await asyncio.sleep(0.001)
        self.clock += seconds

    async def models(self, request):
        return web.json_response({"data": [{"id": self.model}, {"id": "second"}]})

    async def generate(self, request):
        body, native = await request.json(), request.path == "/generate"
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        self.keys.add(request.headers.get("authorization"))
        if fault == "status":
            return web.Response(status=500, text="out of order")
        count = body["sampling_params"]["max_new_tokens"] if native else body["max_tokens"]
        if not body["stream"]:
            await self.wait(FIRST + GAP * (count - 1))
            return web.json_response(
                {"text": "a" * count} if native else {"choices": [{"text": "a" * count}]}
            )

        self.active += 1
        self.most_active = max(self.most_active, self.active)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for place in range(count + 1):
            await self.wait([0, FIRST, GAP][min(place, 2)])
            event = {"text": "a" * place} if native else {"choices": [{"text": "a" * bool(place)}]}
            self.sent += 1
            await response.write(f": comment\r\ndata: {json.dumps(event)}\r\n\r\n".encode())
        self.active -= 1
        if fault == "event":
            await response.write(b'data: {"error": {"message": "halfway"}}\n\n')
        elif not native:
            self.sent += 1
            await response.write(b'data: {"choices": [], "usage": {"completion_tokens": %d}}\n\n' % count)
        if fault != "cut":
            await response.write(b"data: [DONE]\n\n")
        return response

    @contextlib.asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.add_routes([web.post(path, self.generate) for path in ("/generate", "/v1/completions")])
        app.add_routes([web.get("/v1/models", self.models)])
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
        await runner.cleanup()


@pytest.fixture
def mock(tiny):
    mock = Mock()
    mock.model = str(tiny)
    with servers.in_thread(mock.listening()) as mock.port:
        yield mock


@pytest.fixture
def mock_clock(mock, monkeypatch):
    take = clients.Exchange.take

    def counted(*arguments):
        take(*arguments)
        mock.taken += 1

    mock.in_step = True
    monkeypatch.setattr(clients.Exchange, "take", counted)
    for module in (clients, serving, server_latency):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: mock.clock))


@pytest.fixture
def bench(run, mock):
    def bench(*flags):
        sizes = ["--num-prompts", 6, "--random-input-len", 10, "--random-output-len", 5]
        return run("bench", "serving", "--port", mock.port, *sizes, "--random-range-ratio", 1, *flags)

    return bench


def rows():
    return [json.loads(line) for line in Path("result.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_the_statistics_match_the_mocks_delays(backend, bench, mock, mock_clock):
    result = bench("--backend", backend, "--max-concurrency", 1, "--random-range-ratio", 0.3)

    asked = [body.get("max_tokens") or body["sampling_params"]["max_new_tokens"] for body in mock.bodies[1:]]
    read = sum(len(body.get("prompt") or body["text"]) for body in mock.bodies[1:])
    latencies = sorted(1e3 * (FIRST + GAP * (count - 1)) for count in asked)
    duration = sum(latencies) / 1e3
    expected = {
        "version": 1,
        "backend": backend,
        "dataset_name": "random",
        "request_rate": None,
        "max_concurrency": 1,
        "duration": duration,
        "completed": 6,
        "failed": 0,
        "concurrency": 1,
        "total_input_tokens": read,
        "input_throughput": read / duration,
        "total_output_tokens": sum(asked),
        "output_throughput": sum(asked) / duration,
        "total_output_tokens_retokenized": sum(asked),
        "request_throughput": 6 / duration,
        "mean_e2e_latency_ms": statistics.mean(latencies),
        "median_e2e_latency_ms": statistics.median(latencies),
        "std_e2e_latency_ms": statistics.pstdev(latencies),
        "p99_e2e_latency_ms": statistics.quantiles(latencies, n=100, method="inclusive")[-1],
    }
    for name, delay in {"ttft": FIRST, "tpot": GAP, "itl": GAP}.items():
        expected |= {f"{each}_{name}_ms": 1e3 * delay for each in ("mean", "median", "p99")}
        expected[f"std_{name}_ms"] = 0
    assert len(set(asked)) > 1
    assert rows() == [pytest.approx(expected, abs=1e-6)]
    assert "200.00" in result.out
    assert "6/6" in result.err


def test_without_streaming_the_first_token_comes_with_the_last(bench, mock_clock):
    bench("--disable-stream", "--max-concurrency", 1)

    [row] = rows()
    assert row["median_ttft_ms"] == row["median_e2e_latency_ms"] == pytest.approx(1e3 * (FIRST + 4 * GAP))
    assert row["median_itl_ms"] is None


def test_failures_are_named_and_left_out(bench, mock):
    mock.faults = {1: "status", 2: "event", 3: "cut"}

    result = bench()

    [row] = rows()
    assert (row["completed"], row["failed"], row["total_output_tokens"]) == (3, 3, 15)
    assert all(cause in result.err for cause in ("out of order", "halfway", "without [DONE]"))


def test_a_failed_trial_ends_the_run(bench, mock):
    mock.faults = {0: "status"}

    result = bench()

    assert (result.status, len(mock.bodies), rows()) == (1, 1, [])
    assert "The trial request failed" in result.err


def test_flags_shape_the_requests(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    extra = '{"sampling_params": {"top_k": 3}, "tag": 1}'

    bench("--disable-ignore-eos", "--extra-request-body", extra, "--max-concurrency", 2)

    sampling = {"temperature": 0, "ignore_eos": False, "max_new_tokens": 5, "top_k": 3}
    assert mock.bodies[1] == {
        "text": mock.bodies[0]["text"],
        "stream": True,
        "sampling_params": sampling,
        "tag": 1,
    }
    assert (mock.keys, mock.most_active) == ({"Bearer key"}, 2)


def test_arrivals_are_poisson_and_keep_to_their_schedule(bench, monkeypatch):
    send_all, pauses = serving.send_all, []

    def noting(client, path, bodies, given, limit):
        pauses.extend(given)
        return send_all(client, path, bodies, given, limit)

    monkeypatch.setattr(serving, "send_all", noting)

    bench("--num-prompts", 200, "--request-rate", 400, "--random-output-len", 1)

    assert statistics.mean(pauses) == pytest.approx(1 / 400, rel=0.2)
    assert statistics.stdev(pauses) == pytest.approx(1 / 400, rel=0.3)
    assert rows()[0]["duration"] >= sum(pauses[:-1])


def test_random_prompts_have_the_lengths_asked_for(solo):
    samples = workloads.random_samples(solo._tokenizer, random.Random(0), 200, 10, 4, 0.5)

    assert {len(solo._tokenizer.encode(each.prompt)) for each in samples} == set(range(5, 11))
    assert {each.output_len for each in samples} == {2, 3, 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharegpt_gives_first_turns_of_usual_length(encoding, bench, mock):
    turns = [["héllo", "a reply", "more"], ["no reply"], ["hi", "too short"], ["x" * 1025, "too long"], []]
    data = [{"conversations": [{"value": text} for text in each]} for each in turns]
    Path("data.json").write_text(json.dumps(data, ensure_ascii=False, indent=1), encoding, newline="\r\n")

    result = bench("--backend", "vllm", "--dataset-path", "data.json")

    assert [(body["prompt"], body["max_tokens"]) for body in mock.bodies[1:]] == [("héllo", 7)]
    assert (rows()[0]["dataset_name"], rows()[0]["total_input_tokens"]) == ("sharegpt", 6)
    assert "only 1 usable" in result.err


def test_sharegpt_may_be_json_lines_with_system_turns(bench, mock):
    turns = [("system", "Be brief."), ("human", "Why\u2028not?"), ("gpt", "a reply")]
    entry = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    Path("data.jsonl").write_text(f"{json.dumps(entry, ensure_ascii=False)}\n\n" * 2, "utf-8")

    bench("--backend", "vllm", "--dataset-path", "data.jsonl")

    assert [(body["prompt"], body["max_tokens"]) for body in mock.bodies[1:]] == [("Why\u2028not?", 7)] * 2


def test_a_result_starts_a_line_of_its_own(tmp_path):
    path = tmp_path / "result.jsonl"
    path.write_text('{"run_name": "old"}')

    for name in ("new", "newer"):
        measure.append(path, {"run_name": name})

    assert [json.loads(line)["run_name"] for line in path.read_text().splitlines()] == ["old", "new", "newer"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset-name", "sharegpt"], "--dataset-path"),
        (["--dataset-path", "missing.json"], "Cannot read missing.json"),
        (["--dataset-path", "result.jsonl"], "not in ShareGPT's format"),
        (["--request-rate", "nan"], "--request-rate"),
        (["--random-range-ratio", 2], "--random-range-ratio"),
        (["--extra-request-body", "[1]"], "JSON object"),
        (["--tokenizer", "./nowhere"], "--tokenizer"),
        (["--base-url", "nowhere"], "http://"),
        (["--output-file", "no/folder"], "Cannot write"),
    ],
)
def test_bad_flags_get_a_message_before_any_request(flags, message, bench, mock):
    result = bench(*flags)

    assert (result.status, mock.bodies) == (1, [])
    assert message in result.err


def test_a_server_that_is_not_there_gets_a_message(run):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = run("bench", "serving", "--port", silent.getsockname()[1])

    assert result.status == 1
    assert "No usable reply from" in result.err


@pytest.mark.parametrize("backend", ["sglang-native", "sglang-oai"])
def test_serving_runs_against_our_server(backend, run, server, tiny):
    sizes = [
        "--num-prompts",
        8,
        "--random-input-len",
        20,
        "--random-output-len",
        6,
        "--random-range-ratio",
        1,
    ]

    run(
        "bench",
        "serving",
        "--backend",
        backend,
        "--base-url",
        server.url + "/v1/",
        "--tokenizer",
        tiny,
        *sizes,
    )

    [row] = rows()
    assert (row["completed"], row["total_input_tokens"], row["total_output_tokens"]) == (8, 160, 48)


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_a_reply_that_ends_early_counts_as_what_it_is(backend, run, server, tiny):
    stop = {"stop_token_ids": list(range(264))}
    extra = json.dumps({"sampling_params": stop} if backend == "sglang" else stop)
    flags = ["--num-prompts", 3, "--random-input-len", 8, "--random-output-len", 20, "--tokenizer", tiny]

    run(
        "bench",
        "serving",
        "--backend",
        backend,
        "--base-url",
        server.url,
        "--extra-request-body",
        extra,
        *flags,
    )

    assert rows()[0]["total_output_tokens"] == 3


def test_server_latency_does_not_skip_a_failure(run, mock):
    mock.faults = {2: "status"}

    result = run(
        "bench", "server-latency", "--base-url", f"http://127.0.0.1:{mock.port}", "--batch-size", 1, 2
    )

    assert (result.status, len(rows())) == (1, 1)
    assert "out of order" in result.err


def test_server_latency_times_each_case_after_a_warm_up(run, mock, mock_clock):
    url = f"http://127.0.0.1:{mock.port}"

    run(
        "bench",
        "server-latency",
        "--base-url",
        url,
        "--batch-size",
        1,
        4,
        "--output-len",
        5,
        "--run-name",
        "x",
    )

    shapes = [(len(body["input_ids"]), len(body["input_ids"][0])) for body in mock.bodies]
    case = {"version": 1, "run_name": "x", "batch_size": 4, "input_len": 1024, "output_len": 5}
    speed = {"latency": 0.4, "output_throughput": 4 * 5 / 0.4, "overall_throughput": 4 * 1029 / 0.4}
    assert shapes == [(16, 1024), (1, 1024), (4, 1024)]
    assert rows()[1] == pytest.approx(case | speed)


def test_server_latency_starts_a_server_and_skips_what_it_refuses(run, tiny):
    result = run("bench", "server-latency", tiny, *servers.EAGER, "--input-len", 8, 600, "--skip-warmup")

    assert [row["input_len"] for row in rows()] == [8]
    assert "Skipping batch 1, 600 in" in result.err
    assert "Warming up with" not in result.err
    assert not multiprocessing.active_children()


def test_server_latency_needs_one_server(run, mock, tiny):
    url = ["--base-url", f"http://127.0.0.1:{mock.port}"]

    for flags, message in [
        ([], "either"),
        ([tiny, *url], "either"),
        ([*url, "--dtype", "float16"], "--dtype"),
    ]:
        result = run("bench", "server-latency", *flags)
        assert result.status == 1
        assert message in result.err
