"""Where bytes come from and go to: connections, credentials, host limits and the retry of one request."""
