"""What quantized models need from transformers, which is used only once the program imports it.

`from_pretrained` answers a `quant_method` that it does not know with a warning, and then fills the
quantized layers at random. It raises an error if that key is missing. So dsops saves a
`quantization_config` without the key, and supplies the key while loading: where dsops has not been
imported, the checkpoint does not load.
"""
