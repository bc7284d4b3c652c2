"""Runs in a pod, with the standard library alone, and prints one line of JSON for each answer.

Its argument has `url`, `key` and `body`. With `repeat`, it goes on until its standard input is closed.
"""

import json
import select
import sys
import urllib.error
import urllib.request


def ask(url, key="", body=None):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as answer:
            return {"status": answer.status, "text": answer.read().decode()}
    except urllib.error.HTTPError as error:
        return {"status": error.code, "text": error.read().decode()}
    except Exception as error:
        return {"status": type(error).__name__, "text": str(error)}


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    pause = order.pop("repeat", None)
    print(json.dumps(ask(**order)), flush=True)
    while pause is not None and not select.select([sys.stdin], [], [], pause)[0]:
        print(json.dumps(ask(**order)), flush=True)
    if pause is not None:
        print(json.dumps(ask(**order)), flush=True)
