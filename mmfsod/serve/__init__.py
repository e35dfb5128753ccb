"""The HTTP server of `mmfsod serve`. It needs the packages of the extra `serve`."""
