"""Measures `recipe-gen exec --fast` against `recipe-gen exec`, on other people's projects."""
