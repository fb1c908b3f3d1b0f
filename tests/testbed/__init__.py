"""Object stores, catalogs and reference readers for the black-box suites, fetched on first use and run on loopback."""
