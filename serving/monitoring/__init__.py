"""Metrics, the usage routes and the dashboard. They only read."""
