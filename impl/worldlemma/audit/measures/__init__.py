"""What the auditor measures, one file for each family. Measures see only `protocols`."""
