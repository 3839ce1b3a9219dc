"""What we plug into Megatron-Core. Modules that need it import it through `core`."""
