"""The `rankstep` command: one module for each subcommand."""
