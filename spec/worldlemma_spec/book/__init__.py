"""The spec as a book: its docstrings as pages of Markdown, with the formulas typeset."""
