"""The fast engine: libcurl, through pycurl, driven on the event loop's thread."""

import importlib
import os
import sys

# pycurl's Windows wheel has two TLS libraries, and picks one as it loads. OpenSSL judges certificates as on the other
# engine, and Schannel cannot be given any under Wine. A program that has loaded pycurl already keeps its choice.
if sys.platform == "win32" and "CURL_SSL_BACKEND" not in os.environ:
    os.environ["CURL_SSL_BACKEND"] = "openssl"
    try:
        importlib.import_module("pycurl")
    finally:
        del os.environ["CURL_SSL_BACKEND"]
