"""Decoding pictures and videos."""
