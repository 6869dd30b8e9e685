"""The requests and answers of the admin API. The client imports them, so they import no database library."""
