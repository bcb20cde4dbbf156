"""The study of "A Practical Auditing Framework for World Models", on our own DreamerV3 runs."""
