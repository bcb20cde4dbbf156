"""The file formats that trainers write, read as data and a piece at a time."""
