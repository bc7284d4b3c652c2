ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


def key_of(tenant):
    return {"Authorization": f"Bearer {tenant}-key"}


def complete(server, tenant, headers=(), **body):
    body = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True} | body
    return server.http.post("/v1/completions", json=body, headers=key_of(tenant) | dict(headers))


def endless(server, tenant, **body):
    return server.http.stream("POST", "/v1/completions", json=ENDLESS | body, headers=key_of(tenant))


def models(server, tenant):
    """The `root` of each model that the tenant is shown."""
    return {
        card["id"]: card["root"]
        for card in server.http.get("/v1/models", headers=key_of(tenant)).json()["data"]
    }
