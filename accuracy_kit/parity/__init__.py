"""Compare two implementations of one model, by their taps or by their log-probabilities.

The command line calls `comparing.compare` and `launching.tap_command`. Nothing is imported here, since the user's
own process loads `watcher`.
"""
