"""The OpenAI-compatible server, and the packages and handlers for TorchServe and Triton."""

# All that a client learns of an internal error.
MODEL_FAILED = "The model failed on this request. See the server's log."
