import json

import pytest

from tests.models import checkpoints
from tests.server import servers


@pytest.mark.gpu
def test_on_a_gpu_a_warm_server_compiles_nothing_more(tiny, solo):
    prompts = checkpoints.prompts(2, 5, 70, 300)  # a step that reads one token is captured on first use
    expected = checkpoints.token_ids(solo.generate(prompts, max_new_tokens=8, ignore_eos=True))
    sampling = {"max_new_tokens": 8, "ignore_eos": True}
    with servers.command(tiny, "--dtype", "float32", "--max-batch", 8, "--cache-tokens", 2048) as (_, server):
        warm = server.ask("/stats")
        sent = [server.send("/generate", {"input_ids": ids, "sampling_params": sampling}) for ids in prompts]

        assert [json.load(each.getresponse())["output_ids"] for each in sent] == expected
        assert server.ask("/stats") == warm
