"""Tell rounding from a bug, by a floor that reruns with rounding-sized noise have measured."""
