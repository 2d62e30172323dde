"""Watch what no row of a record shows, for the findings that need no baseline."""
