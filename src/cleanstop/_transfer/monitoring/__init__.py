"""Watch transfers as they run: progress, pace and stalls."""
