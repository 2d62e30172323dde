"""One reader for each way to write a log."""
