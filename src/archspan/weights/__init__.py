"""How weights go from the trainer's ranks to servers. The built-in sampler reads the bridge's stream itself."""
