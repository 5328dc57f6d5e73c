"""The `backburn` command. Each subcommand's module has a `configure_parser`, and its docstring is the help text."""
