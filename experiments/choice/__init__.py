"""Can an audit choose a checkpoint? See docs/studies/choice.md."""
