"""Says how a CDN or a reverse proxy will treat a site's pages."""
