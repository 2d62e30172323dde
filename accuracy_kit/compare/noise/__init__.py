"""Tell rounding noise from a bug, by holding the distance between two runs against a measured floor."""
