"""Where bytes come from. A store gives "the bytes of version V from offset N" and knows no files or retries."""
