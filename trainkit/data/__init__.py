"""Readers, fitted preprocessing, splits and resumable batches."""
