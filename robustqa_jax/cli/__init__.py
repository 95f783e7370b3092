"""The command line: flag parsing and subcommands."""
