"""Checkpoints: saving, keeping, finding and uploading them."""
