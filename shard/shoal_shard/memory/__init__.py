"""What goes where in a rank's memory: the plan made before loading, and the pages handed out after it."""
