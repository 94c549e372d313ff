"""From what the user gave to named files."""
