"""Write runs and sweeps as one page for a browser. The page's own HTML, CSS and JavaScript are in `page/`."""
