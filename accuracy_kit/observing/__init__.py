"""Put the recorder together within a training's process, from the adapters and the features' watchers."""
