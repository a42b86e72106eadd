"""What lies behind a URL: object stores and other fsspec file systems, and the model hub."""
