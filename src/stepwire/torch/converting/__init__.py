"""Turns a plain model into one on tables."""
