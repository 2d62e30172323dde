"""Other tools' records, read into the same table as ours."""
