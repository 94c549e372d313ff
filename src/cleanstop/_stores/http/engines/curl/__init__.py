"""The fast engine: libcurl, through pycurl, driven on the event loop's thread."""
