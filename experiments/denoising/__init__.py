"""How close the denoiser and the causal-state filter come to the best possible."""
