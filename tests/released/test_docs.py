"""The Python blocks of the README and the docs run: those of a page in order, in one namespace.

They run in a folder where each hub name is a tiny checkpoint, and a server's address is that of our own. To
be quick, models load on the CPU, and are traced and split but not given to Inductor.
"""

import functools
import importlib.metadata
import re
import runpy
from pathlib import Path

import pytest
import torch

import graphcomp
from graphcomp.models import Engine

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]
HUB_NAME = re.compile(r'"([\w-]+/[\w.-]+)"')
ADDRESS = re.compile(r"https?://[\w.-]+:\d+")

TRANSFORMERS = """
import torch, graphcomp
from transformers import AutoModelForCausalLM
name, inputs = MODEL, {"input_ids": torch.tensor([[1, 2, 3]])}
model = AutoModelForCausalLM.from_pretrained(name)
"""

# What a page's fragments take for granted. Every page also has `MODEL`.
PREAMBLES = {
    "drop-in.md": TRANSFORMERS,
    "quantization.md": "from graphcomp.models import Engine",
    "experts.md": """
import torch
gate, up = torch.randn(2, 512, 256)
numbers, scales = torch.ones(256, 512, dtype=torch.int8), torch.ones(256, 4)
""",
    "sparse.md": """
import torch
from graphcomp.models import Engine
def ints(*values):
    return torch.tensor(values, dtype=torch.int32)
fields = dict(
    host_cache=torch.randn(8, 16), device_cache=torch.zeros(5, 16), host_cache_locs=torch.arange(8)[None],
    device_buffer_tokens=ints([-1] * 5), device_buffer_locs=ints([0, 1, 2, 3, 4]), page_size=1,
)
top_k_tokens, one_steps_tokens = ints([[0, 1], [1, 2]]), ints([2, 3])
seq_lens, req_pool_indices, num_real_reqs = ints(8, 8), torch.tensor([0]), ints(1)
""",
}


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)
    for owner, name in [(graphcomp, "compile"), (graphcomp.hf, "optimize")]:
        monkeypatch.setattr(owner, name, functools.partial(getattr(owner, name), compiler="eager"))
    load = functools.partial(Engine.from_pretrained, compiler="eager", device="cpu")
    monkeypatch.setattr(Engine, "from_pretrained", load)


def script_of(page):
    """The page's code, with each line at its number in the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, checkpoint, request, tmp_path):
    script = script_of(page)
    is_installed = importlib.metadata.entry_points(group="torch_dynamo_backends", name="graphcomp")
    if 'backend="graphcomp"' in script and not is_installed:
        pytest.skip("graphcomp is not installed")
    if "import OpenAI" in script:
        pytest.importorskip("openai")
    script = ADDRESS.sub(lambda _: request.getfixturevalue("server"), script)
    for name in set(HUB_NAME.findall(script)):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(checkpoint)

    names = {"MODEL": str(checkpoint)}
    exec(PREAMBLES.get(page.name, ""), names)
    path = tmp_path / f"{page.stem}.py"
    path.write_text(script)
    runpy.run_path(str(path), names, run_name="__main__")
