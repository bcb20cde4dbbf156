"""Finding, by statistical tests on experience, which observations matter and at what delay."""
