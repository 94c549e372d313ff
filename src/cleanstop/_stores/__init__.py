"""Where bytes come from and go to. A backend knows nothing of files or retries."""
