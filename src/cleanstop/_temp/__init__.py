"""Temp files and atomic writes that leave nothing behind."""
