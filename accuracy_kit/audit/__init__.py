"""Find out whether a training is right, by experiments on one of its steps."""
