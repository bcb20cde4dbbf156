"""Playing a checkpoint's own policy in a Gymnasium environment, for experience and a return."""
