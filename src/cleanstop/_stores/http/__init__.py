"""HTTP: the rules, written once, above the engines."""
