"""How far quantization moves a real model, beside other libraries at the same size."""
