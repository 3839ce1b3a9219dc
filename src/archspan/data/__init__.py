"""From users' files to token ids."""
