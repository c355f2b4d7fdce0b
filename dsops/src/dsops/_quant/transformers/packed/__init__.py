"""Other libraries' formats, which pack integer codes into words of 32 bits.

In all of them a value is (field - zero point) * scale, where the field is an unsigned number.
"""
