"""`python -m worldlemma`."""

from worldlemma.cli import main

main()
