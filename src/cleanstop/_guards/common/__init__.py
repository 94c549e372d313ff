"""What the guards are built from."""
