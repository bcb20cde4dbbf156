"""A mapping from each trainer's stored weights to the one `WorldModel`."""
