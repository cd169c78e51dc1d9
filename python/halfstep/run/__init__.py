"""`python -m halfstep.run COMMAND...` runs a command with halfstep's optimizers registered."""
