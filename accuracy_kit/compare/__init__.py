"""From rows to a verdict and findings, and the baselines that they are held against."""
