"""Runs a project's build script on a simulated machine, where nothing is compiled or fetched.

This package runs in the subprocess that simulator.py starts, and protocol.py defines what the two
exchange. It can import only the standard library, setuptools and `packaging`, so the result does
not depend on what is installed. Every other package and program is replaced by a stand-in.

The stand-ins only record what a script asks for. It is the sandbox that keeps it from doing harm.
"""
