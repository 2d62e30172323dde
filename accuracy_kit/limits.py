"""The largest inputs that are accepted. They lie far above real use, and beyond them the refusal is quick."""

RANKS = 4096
STEPS = 10**9
ROWS = 10**9
PROFILE_BYTES = 1 << 20
JSON_BYTES = 1 << 28
ZIPPED_BYTES = 1 << 30
LINE_CHARACTERS = 1 << 26
NESTING = 100
CHECKPOINT_ENTRIES = 10**6
DIMENSIONS = 16
