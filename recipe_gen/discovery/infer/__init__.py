"""Decides on switches, archs, requirements and forcing parts. analysis.py has the results."""
