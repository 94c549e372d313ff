"""Where downloaded bytes go: hash, decode, transform, write, commit."""
