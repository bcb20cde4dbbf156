"""The noisy-control study: sweep presets, and the results that the manual quotes."""
