"""Staged files and folders, the commit, lock waits and the disk workers."""
