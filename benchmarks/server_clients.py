"""The clients of benchmarks/server.py: one stream for each request body on standard input, all at once.

It only collects bytes while it is timed, and imports nothing heavy.
"""

import json
import re
import selectors
import socket
import sys
import time


def main():
    port, bodies = int(sys.argv[1]), [line.encode() for line in sys.stdin.read().splitlines()]
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    )
    selector, replies = selectors.DefaultSelector(), [bytearray() for _ in bodies]
    started, cpu = time.perf_counter(), time.process_time()
    for body, reply in zip(bodies, replies, strict=True):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(head % len(body) + body)
        selector.register(connection, selectors.EVENT_READ, reply)
    while selector.get_map():
        for key, _ in selector.select():
            if received := key.fileobj.recv(2**16):
                key.data.extend(received)
            else:
                selector.unregister(key.fileobj).fileobj.close()
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu

    counts = [re.search(rb'"completion_tokens":(\d+)', reply) for reply in replies]
    if not all(counts):
        sys.exit(f"a stream failed: {replies[counts.index(None)][-500:].decode()}")
    tokens, events = sum(int(count[1]) for count in counts), sum(each.count(b'"index"') for each in replies)
    print(json.dumps({"seconds": seconds, "cpu": cpu, "tokens": tokens, "events": events}))


if __name__ == "__main__":
    main()
