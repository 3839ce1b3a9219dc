"""Built-in rewards, and the processes that run any reward."""
