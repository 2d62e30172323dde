"""Name the faults that the recorded numbers show."""
