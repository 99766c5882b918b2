"""Sampling under hard bounds."""
