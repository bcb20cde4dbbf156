"""The causal state: its models, their training, and the wrappers that hand it to an agent."""
