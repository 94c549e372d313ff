"""The forms that a list of sources can take."""
