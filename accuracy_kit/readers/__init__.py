"""Turn runs, checkpoints and other tools' files into records."""
