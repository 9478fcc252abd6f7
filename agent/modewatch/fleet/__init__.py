"""The receiving side: store, web page and metrics."""
