"""Kernels that know no framework. Only the backends' bridges use them; nothing here is public."""

__all__: list[str] = []
