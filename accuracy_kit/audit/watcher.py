"""Follow the step that `audit` asks for, and run the experiments on it."""
