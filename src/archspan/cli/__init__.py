"""The `archspan` command: parse, call, print. Heavy libraries are imported by the command that needs them."""

import sys
import traceback

import typer

from archspan.cli import debugging, machine, models, planning, runs
from archspan.errors import RunError, UserError, printable
from archspan.quiet import silence_libraries

app = typer.Typer(
    help="RL post-training of Hugging Face language and vision-language models on Megatron-Core.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(runs.app)
app.add_typer(planning.app)
app.add_typer(debugging.app)
app.add_typer(models.app)
app.add_typer(machine.app)


def main() -> None:
    silence_libraries()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except UserError as error:
        _leave(f"Error: {error}", 2)
    except (RunError, OSError) as error:
        _leave(f"Error: {error}", 1)
    except Exception:
        _leave(traceback.format_exc(), 1)


def _leave(message: str, status: int) -> None:
    print(printable(message.rstrip()), file=sys.stderr)
    sys.exit(status)
