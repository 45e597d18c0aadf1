"""HTTP routes outside Gradio: file uploads and the session's state revision."""

import shutil
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from .messages import format_message
from .page import Page
from .session import Session
from .session_store import SessionMiddleware
from .upload import Upload


def build_app_options(page: Page) -> dict[str, Any]:
    """Return keyword arguments for FastAPI."""

    def get_revision(request: Request) -> Response:
        return PlainTextResponse(page.compute_revision(request.state.session), headers={"Cache-Control": "no-store"})

    routes = [
        Route("/session/revision", get_revision),
        _make_upload_route("frames", Session.load_clip),
        _make_upload_route("keyframes", Session.load_keyframes),
    ]
    return {"routes": routes, "middleware": [Middleware(SessionMiddleware, page.sessions)]}


def _make_upload_route(name: str, on_complete: Callable[[Session, Upload], None]) -> Route:
    """The request body is one file. The query has its `name`, and `last` if it is the upload's final file."""

    async def handle_upload(request: Request) -> Response:
        session, upload_id, query = request.state.session, request.path_params["upload_id"], request.query_params
        upload = session.pending_uploads.pop(upload_id, None) or Upload(session.create_subdirectory() / name)
        try:
            await upload.receive_file(query.get("name", ""), request.stream())
            if "last" in query:
                await run_in_threadpool(on_complete, session, upload)
            else:
                session.pending_uploads[upload_id] = upload
        except (ValueError, OSError, ClientDisconnect) as error:
            shutil.rmtree(upload.directory.parent, ignore_errors=True)
            return PlainTextResponse(format_message(str(error), session.directory), 409)
        return Response()

    return Route(f"/session/{name}/{{upload_id}}", handle_upload, methods=["POST"])
