"""Adapters: all that the kit knows about each way of holding and updating weights."""
