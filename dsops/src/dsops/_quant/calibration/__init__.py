"""Uses the inputs that a model's weights meet to quantize them better.

With no data from the user, random tokens show which columns have large inputs, and the search for
scales favours those. With data, each column's error is also made up for by later columns (gptq.py).
"""
