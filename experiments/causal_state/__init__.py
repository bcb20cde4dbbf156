"""What the causal state drops, keeps and recalls, and what that earns."""
