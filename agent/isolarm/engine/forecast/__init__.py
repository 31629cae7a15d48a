"""Forecast incidents: a metric is heading for a bound."""
