"""Training with fp8 products. docs/explanation/fp8.md has the design."""
