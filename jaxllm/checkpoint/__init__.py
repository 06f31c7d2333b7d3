"""Reading and writing models: the hub, model families, quantised formats and Orbax."""
