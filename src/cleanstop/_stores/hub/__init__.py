"""The Hugging Face Hub: addresses, settings, listings and files, over the HTTP backend."""
