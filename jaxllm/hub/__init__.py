"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""
