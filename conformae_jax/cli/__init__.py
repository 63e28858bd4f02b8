"""The `conformae` command: a module for each subcommand."""
