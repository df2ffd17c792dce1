import json
import os
import re
import shutil
import subprocess
import textwrap

import pytest
import torch

import graphcomp
from graphcomp._cli import main

TWO_BREAKS = """
def double(x):
    print("é")
    x = x * 2
    return x * x.sum().item()
"""
CLEAN = """
@graphcomp.compile(compiler="eager")
def scale(x, factor=2):
    return x * factor

scale(torch.ones(3))
"""


@pytest.fixture
def explain(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *options, arguments=(), encoding="utf-8", newline="\n"):
        text = f"# coding: {encoding}\nimport sys, torch, graphcomp\n{textwrap.dedent(source)}"
        (tmp_path / "script.py").write_text(text, encoding=encoding, newline=newline)
        with pytest.raises(SystemExit) as stop:
            main(["explain", *options, "script.py", *arguments])
        return stop.value.code, *capfd.readouterr()

    return run


def kinds(output):
    return [(finding["kind"], finding["code"]) for finding in json.loads(output)["findings"]]


def test_a_clean_script_gets_its_arguments_and_exits_with_0(explain):
    status, out, _ = explain(CLEAN + "print(sys.argv)", arguments=["--model", "x"])
    assert status == 0 and "script.py', '--model', 'x']" in out and "no findings" in out


def test_a_script_that_dies_at_its_first_break_shows_its_traceback_and_all_breaks(explain):
    source = TWO_BREAKS + "torch.compile(double, backend='eager', fullgraph=True)(torch.ones(3))"
    status, out, err = explain(source, "--json", encoding="latin-1", newline="\r\n")

    assert status == 3 and "Traceback" in err and "runpy" not in err
    assert kinds(out) == [("graph break", 'print("é")'), ("capture hazard", "return x * x.sum().item()")]


def test_json_has_stdout_to_itself_and_the_script_runs_once(explain):
    status, out, err = explain(TWO_BREAKS + "graphcomp.compile(double)(torch.ones(3))", "--json")
    assert status == 1 and len(kinds(out)) == 2 and err.count("é") == 1


def test_retraces_are_found_on_both_paths(explain):
    source = """
    class Plain(torch.nn.Module):
        def forward(self, x):
            return x + 1

    plain = torch.compile(Plain(), backend="eager")
    scale(torch.ones(3), 3), plain(torch.ones(3)), plain(torch.ones(3).double())
    """
    _, out, _ = explain(CLEAN + textwrap.dedent(source), "--json")
    assert [kind for kind, _ in kinds(out)] == ["retrace", "retrace"]


def test_a_trace_that_cannot_be_stored_is_a_cache_miss(explain):
    source = """
    @torch.compiler.allow_in_graph
    def opaque(x):
        return x + 1

    graphcomp.compile(lambda x: opaque(x), compiler="eager")(torch.ones(3))
    """
    assert [kind for kind, _ in kinds(explain(source, "--json")[1])] == ["cache miss"]


@pytest.mark.parametrize("arguments", [[], ["absent.py"], ["--html", "no/folder.html", __file__]])
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", *arguments])


def test_the_dump_has_every_form_and_an_index_even_from_a_warm_cache(tmp_path, monkeypatch):
    graphcomp.compile(torch.nn.Tanh())(torch.ones(3))
    monkeypatch.setenv("GRAPHCOMP_DUMP", str(folder := tmp_path / "dump"))
    graphcomp.compile(torch.nn.Tanh())(torch.ones(3))

    files = re.findall(r"\]\((.+?)\)", (folder / "index.md").read_text())
    assert sorted([*files, "index.md"]) == sorted(os.listdir(folder))
    forms = [re.search(r"(\w+)\.py$", file)[1] for file in files]
    assert forms == ["decompiled", "graph", "split", "piece0", "kernels", "compiled"]
    assert all("tanh" in (folder / file).read_text() for file in (files[1], *files[3:5]))


def test_a_dump_that_fails_never_fails_the_run(explain, tmp_path, monkeypatch):
    monkeypatch.setattr("depyf.decompile", lambda code: 1 / 0)
    assert explain(CLEAN, "--dump", "dump")[0] == 0
    assert "failed with ZeroDivisionError" in (tmp_path / "dump/index.md").read_text()
    assert explain(CLEAN, "--dump", "script.py/dump")[0] == 0


MARKUP = """
def f(x):
    print("</code><img src=x><script>document.title = 'ran'</script> [bold]\x1b[2J")
    return x + 1

f.__name__ = "<i>f</i>"
torch.compile(f, backend="eager")(torch.ones(3))
"""


def test_source_text_stays_text_in_the_terminal(explain):
    report = explain(MARKUP)[1].partition("1 finding")[2]
    assert "[bold]\\x1b[2J" in report and "\x1b" not in report


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_loads_in_chromium_with_working_links_and_text_as_text(explain, tmp_path):
    explain(MARKUP + CLEAN, "--html", "report.html")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --dump-dom""".split()
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", (tmp_path / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout

    assert not re.search(r"<(img|script|i|link)\b", page) and "<title>graphcomp: script.py</title>" in page
    assert "&lt;img src=x&gt;" in page and "&lt;i&gt;f&lt;/i&gt;" in page
    links = re.findall(r'href="(.*?)"', page)
    assert "#finding-1" in links and all(f'id="{link[1:]}"' in page for link in links)
    assert 'class="piece"' in page and re.search(r"\d ms<", page)


def test_a_notebook_gets_the_page_in_a_frame():
    shown = graphcomp.explain(torch.nn.Tanh(), (torch.ones(3),))._repr_html_()
    assert shown.startswith('<iframe srcdoc="&lt;!doctype html') and shown.count("<") == 2
