"""The ranks: what each one holds, and how the controller calls them, in this process or through Ray."""
