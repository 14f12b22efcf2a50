"""Cost models: their interfaces, and one file a model."""
