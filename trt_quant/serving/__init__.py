"""The OpenAI-compatible server, and the packages and handlers for TorchServe and Triton."""
