"""Find the change, the operator and the line behind a difference."""
