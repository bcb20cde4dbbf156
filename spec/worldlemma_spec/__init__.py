"""The statements of both papers, as code."""
