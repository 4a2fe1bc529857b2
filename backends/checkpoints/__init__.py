"""`save` and `load`: safetensors, whole or in shards, which every backend reads and writes."""
