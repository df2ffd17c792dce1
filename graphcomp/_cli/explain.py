"""`graphcomp explain`: report on all that a script compiles, or on a model from the hub."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from graphcomp import _observers
from graphcomp._cli import common
from graphcomp._errors import GraphcompWarning
from graphcomp.models._loading.hf import auto_class

if TYPE_CHECKING:
    from graphcomp._debug.inspector import Inspector

HAS_FINDINGS, SCRIPT_FAILED = 1, 3  # exit statuses; 2 is for wrong usage


def explain(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SCRIPT [ARGS]...]", help="All that follows the script is passed to it."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A causal LM on the hub, or a folder. No script.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the report as one page.")] = None,
    dump: Annotated[
        Path | None, typer.Option(help="Write each graph, piece and kernel to this folder.")
    ] = None,
    inductor: Annotated[bool, typer.Option("--inductor", help="Time the pieces compiled.")] = False,
) -> None:
    """Find every graph break and capture hazard in one run. Exits with 1 if there is any."""
    if bool(command) == bool(model):
        raise typer.BadParameter("Give either a script or --model NAME.")
    if command and not os.path.isfile(command[0]):
        raise typer.BadParameter(f"There is no script {command[0]!r}.")
    html = html and html.absolute()  # the script may change the current folder
    if html and not os.access(html if html.exists() else html.parent, os.W_OK):
        raise typer.BadParameter(f"{html} cannot be written. Choose a file in a folder that exists.")
    for option in sorted({"--json", "--html", "--dump"}.intersection(command or ())):
        common.messages.print(
            f"{option} goes to the script. If it is for graphcomp, put it before the script."
        )

    from graphcomp._debug import dump as dumps
    from graphcomp._debug import page, script, terminal
    from graphcomp._debug.inspector import Inspector

    inspector, failure = Inspector("inductor" if inductor else "eager" if html else None), None
    with (
        _observers.attached(dumps.at(str(dump))) if dump else contextlib.nullcontext(),
        _stdout_to_stderr() if as_json else contextlib.nullcontext(),
        contextlib.chdir("."),
        warnings.catch_warnings(action="ignore", category=GraphcompWarning),  # the report has them all
    ):
        if command:
            failure = script.run(command[0], command[1:], inspector)
        else:
            _run_model(str(model), inspector, "inductor" if inductor else "eager")

    report = inspector.report(command[0] if command else str(model))
    if failure:
        print(failure, file=sys.stderr)
        report._notes.append("The script failed, so this is what was found until then.")
    if as_json:
        print(terminal.as_json(report, failure))
    else:
        common.results.print(terminal.render(report), soft_wrap=True)
    if html:
        html.write_text(page.render(report), encoding="utf-8")
    raise typer.Exit(SCRIPT_FAILED if failure else HAS_FINDINGS if report.findings else 0)


def _run_model(name: str, inspector: "Inspector", compiler: str) -> None:
    from graphcomp import hf  # which says so if transformers is missing

    folder = common.fetch(name)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    with common.progress(f"Loading {name}"):
        model = auto_class(folder).from_pretrained(folder, dtype=dtype).to(device).eval()
    with common.progress("Tracing"), inspector.watching(), torch.no_grad():
        hf.optimize(model, compiler=compiler)(torch.arange(1, 8, device=model.device)[None])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """For child processes and C libraries too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
