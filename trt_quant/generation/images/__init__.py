"""Images for a language model: its own code prepares a prompt on the host, and calls engines to do so."""
