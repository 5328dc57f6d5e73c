"""The console on which the subcommands print their tables."""

from rich.console import Console

_REDIRECTED_WIDTH = 200  # rich would wrap the tables at 80 columns when the output is a file or a pipe


def make_console() -> Console:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    return console
