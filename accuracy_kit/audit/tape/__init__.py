"""The forward computation of one step, kept so that it can be repeated apart from the model and its framework."""
