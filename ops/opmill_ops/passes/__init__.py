"""Rewrites that make a Graph faster and leave its answers alone."""
