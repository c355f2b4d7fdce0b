"""Turns a source tree into a draft manifest. Imports go down this list:

drafting.py     fetches the project, and runs the pipeline in the sandbox
pipeline.py     the stages, in order
draft/          writes the manifest's text
infer/          decides on switches, archs, requirements and forcing parts
simulator.py    runs the project's build on one simulated machine after another
build_systems/  runs the real CMake or meson. Support for another build system goes here.
static/         reads the project's files without running them
results.py      what a run of the build returns
simulation/     the subprocess in which setup.py runs among stand-ins
sandbox/        keeps the project's code away from the user's files and the network
"""
