"""Keeps a folder of packaging up to date: render, the changes of the bot, adopt and update."""
