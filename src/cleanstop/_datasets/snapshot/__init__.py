"""A repository of the Hugging Face Hub, fetched into huggingface_hub's own cache or into a plain folder."""
