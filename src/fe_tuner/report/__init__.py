"""One self-contained HTML page on a cache. It needs no GPU and no cuDNN."""
