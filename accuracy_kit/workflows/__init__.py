"""Jobs that take several steps. They reach the training only through a subprocess."""
