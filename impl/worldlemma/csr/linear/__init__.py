"""Linear-Gaussian models: fitting them, filtering with them, and the noise that they imply."""
