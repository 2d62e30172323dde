"""Compare two implementations of one model, by their taps or by their log-probabilities."""
