"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware

from lorakeet.api import errors
from lorakeet.api.admin import admin_router, require_token
from lorakeet.api.routes import classify, inference, models, probes, profile, tokens, training
from lorakeet.api.service import Service
from lorakeet.api.threads import ThreadManager
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Pin


def create_app(service: Service) -> FastAPI:
    # Swagger UI and ReDoc load scripts from another host, so only /openapi.json is served.
    app = FastAPI(title="Lorakeet", version=version("lorakeet"), docs_url=None, redoc_url=None)
    app.state.service = service
    errors.install_handlers(app)
    for routes in (probes, inference, classify, models, tokens):
        app.include_router(routes.router)
    app.include_router(training.router, include_in_schema=service.runtime_adapters)
    return app


def allow_origins(app: FastAPI, origins: list[str]) -> None:
    app.add_middleware(
        CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


def add_admin(app: FastAPI, threads: ThreadManager, token: AdminToken, model: Pin) -> None:
    service: Service = app.state.service
    app.include_router(
        admin_router(
            service.registry,
            service.client,
            threads,
            token,
            model,
            lambda: not service.unready(),
            service.callers,
            service.quotas.peers,
        )
    )
    app.include_router(profile.router, dependencies=[Depends(require_token(token))], include_in_schema=False)
