"""Checksums, codecs, lines, safe names, archives and manifests."""
