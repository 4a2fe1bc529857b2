"""What every generated model needs as it runs, on any framework. It loads no tracer or printer."""
