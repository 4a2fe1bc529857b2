"""`save` and `load`: one safetensors file that every backend reads and writes."""
