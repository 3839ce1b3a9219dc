"""Each function here reads a few of verl's keys together, and gives settings of ours."""
