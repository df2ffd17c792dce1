import subprocess
import sys

import pytest

from graphcomp.models import Engine
from tests.models import checkpoints

EAGER = ["--device", "cpu", "--compiler", "none", "--mode", "none"]


@pytest.mark.parametrize(("flags", "prompt"), [([], "<user>hi<reply>"), (["--raw"], "hi")])
def test_the_text_goes_to_stdout_and_the_speed_to_stderr(flags, prompt, run, tiny):
    engine = Engine.from_pretrained(tiny, device="cpu", **checkpoints.EAGER)
    [expected] = engine.generate([prompt], max_new_tokens=20, temperature=0.7, seed=3)

    result = run(
        "generate", tiny, "hi", "--max-new-tokens", 20, "--temperature", 0.7, "--seed", 3, *EAGER, *flags
    )

    assert (result.status, result.out) == (0, expected.text + "\n")
    assert "Loading" in result.err
    assert result.err.endswith("tokens/s\n")


def test_a_model_without_a_chat_template_continues_the_prompt(run, tiny, copy):
    (copy / "chat_template.jinja").unlink()
    flags = ["hi", "--max-new-tokens", 5, *EAGER]

    assert run("generate", copy, *flags).out == run("generate", tiny, "--raw", *flags).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "The prompt is empty"),
        (["x" * 600], "too long"),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--mode", "fastest"], "fastest"),
        (["hi", "--device", "[/bold]"], "[/bold]"),
        (["hi", "--cache-tokens", 2**39], "GiB"),
        (["hi", "--colour"], "--colour"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_message_and_a_failing_status(arguments, message, run, tiny):
    result = run("generate", tiny, *arguments)

    assert result.status
    assert message in result.err
    assert not result.out


@pytest.mark.slow
def test_python_dash_m_shows_no_traceback(copy):
    checkpoints.edit_config(copy, model_type="mamba")
    command = [sys.executable, "-m", "graphcomp", "generate", copy, "hi"]

    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 1
    assert "'mamba' is not supported" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
