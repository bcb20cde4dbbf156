"""What every part shares: errors, devices, storage, settings, the run folder and plot style."""
