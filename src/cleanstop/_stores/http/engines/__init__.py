"""One request and its raw response, through a client library."""
