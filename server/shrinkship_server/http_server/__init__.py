"""HTTP/1.1 on one event loop. Only this package waits for clients, so a stalled one holds no thread.

`listener` accepts connections and drops stalled ones, `connection` reads requests from a `channel` and writes answers
to it, and `gateway` calls the Flask app on a thread. The parser is llhttp, through httptools.
"""
