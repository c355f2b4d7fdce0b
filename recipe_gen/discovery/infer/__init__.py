"""Decides the switches, archs and requirements from what the builds showed."""
