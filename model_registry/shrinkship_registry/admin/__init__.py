"""The bodies of the admin API. The client imports these modules, so they need no database library."""
