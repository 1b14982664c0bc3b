"""Other forms of work, each turned into the one kind of task. Nothing in them is executed."""
