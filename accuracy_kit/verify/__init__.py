"""Answer a question by running the training again: `verify` and `bisect`."""
