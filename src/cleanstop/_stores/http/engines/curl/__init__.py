"""The fast engine: libcurl, through pycurl, in a thread of its own."""
