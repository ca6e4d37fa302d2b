"""Histograms, images, videos and text: the values that users log, and the bytes that stand for them."""
