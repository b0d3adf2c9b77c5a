"""Finds, downloads and decodes images, and serves them in batches."""
