"""A minimal MCP server that lists one tool per page and can hang or exit. In `http` mode, it prints its port."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

TOOLS = ("pid", "note", "hang", "die", "hidden")


def call_tool(name, arguments):
    if name == "note":
        Path("note.txt").write_text(os.environ["NOTE"])
    elif name == "hang":
        Path(arguments["tell"]).write_text(str(os.getpid()))
        time.sleep(600)
    elif name == "die":
        sys.exit("out of memory")
    return {"content": [{"type": "text", "text": str(os.getpid())}]}


def handle_request(request):
    params = request.get("params") or {}
    match request["method"]:
        case "initialize":
            server_info = {"name": "small", "version": "1"}
            result = {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": server_info,
            }
        case "tools/list":
            page = int(params.get("cursor") or 0)
            result = {"tools": [{"name": TOOLS[page], "inputSchema": {"type": "object"}}]}
            result |= {"nextCursor": str(page + 1)} if page + 1 < len(TOOLS) else {}
        case "tools/call":
            result = call_tool(params["name"], params.get("arguments"))
        case _:
            return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "Method not found"}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = 401 if self.headers["X-Team"] != "blue" else 200 if "id" in request else 202
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(handle_request(request)).encode() if status == 200 else b"")


if __name__ == "__main__" and sys.argv[1:] == ["http"]:
    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
elif __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps(handle_request(request)), flush=True)
