"""Checks that run in the merge, since they need more than a record's rows keep. Its metadata keeps their results."""
