"""Asynchronous diffusion: the process, its losses and networks, and the denoiser."""
