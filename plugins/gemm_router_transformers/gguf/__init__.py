"""Opens a GGUF file as a checkpoint. Only this folder imports the `gguf` package."""
