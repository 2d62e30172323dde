"""The command line: one file for each command, with arguments in and an exit status out."""
