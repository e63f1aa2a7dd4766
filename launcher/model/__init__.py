"""The data that the other packages pass around. Nothing here acts on it."""
