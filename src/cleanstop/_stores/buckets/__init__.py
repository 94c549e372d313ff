"""S3, GCS and Azure, through our own HTTP engines."""
