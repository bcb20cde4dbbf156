"""Real sensors: which channels are noisy, how they fail, and the guard on the model's estimate."""
