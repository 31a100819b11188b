"""Texts and images as a model's inputs: n-grams, pixels, or a pretrained backbone's features."""
