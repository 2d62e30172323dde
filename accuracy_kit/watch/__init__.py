"""Stay with a long job, and explain a NaN, a spike or a result that does not repeat when it happens."""
