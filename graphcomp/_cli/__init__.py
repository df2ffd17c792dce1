"""The `graphcomp` command. Each subcommand has a file of its own, and is listed here."""

import typer
from rich.text import Text

from graphcomp._cli import cache, calibrate, explain, generate, serve
from graphcomp._cli.bench import latency, server_latency, serving, startup
from graphcomp._cli.common import ListCommand, messages
from graphcomp._errors import GraphcompError

app = typer.Typer(
    help="Run and measure language models through the piecewise compiler.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
bench = typer.Typer(help="Measure speed on this machine.", no_args_is_help=True)

app.command()(generate.generate)
app.command()(serve.serve)
app.command(context_settings={"allow_interspersed_args": False})(explain.explain)
app.command()(calibrate.calibrate)
app.add_typer(bench, name="bench")
bench.command(cls=ListCommand)(latency.latency)
bench.command()(serving.serving)
bench.command(cls=ListCommand)(server_latency.server_latency)
bench.command()(startup.startup)
app.add_typer(cache.app, name="cache")


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="graphcomp")
    except GraphcompError as error:
        messages.print(Text.assemble(("Error: ", "bold red"), str(error)), soft_wrap=True)
        raise SystemExit(1) from None
