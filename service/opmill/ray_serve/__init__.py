"""Replicas of the service on Ray Serve, over one shared store."""
