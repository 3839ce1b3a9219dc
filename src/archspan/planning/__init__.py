"""Plans a job from its config alone: its layouts, their memory, and their modelled times. It needs no GPU."""
