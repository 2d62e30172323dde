"""From two records to a verdict and its findings."""
