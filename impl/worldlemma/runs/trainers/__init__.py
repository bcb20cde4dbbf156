"""The trainers whose run folders can be opened."""
