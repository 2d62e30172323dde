"""Follow what is sampled from a model, in any process, and hold it against the training that uses it."""
