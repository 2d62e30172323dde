"""What to train and how: the settings and their files."""
