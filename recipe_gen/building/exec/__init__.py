"""`exec`: any build command under the forced toolchain, and a check of what it wrote."""
