"""Find baselines, and make runs into them."""
