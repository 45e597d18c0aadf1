"""Event handlers of the web page. Buttons and fields modify the session, and one refresh handler renders it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gradio as gr

from ..jobs.capabilities import get_unsupported_options
from ..jobs.provenance import compute_fingerprint
from ..jobs.settings import DEMO_PROMPTS_MESSAGE
from .form import Form, generate_seed
from .layout import Layout
from .session import AppContext, BusyError, Session
from .session_store import SessionStore
from .view import View, build_field_properties, build_view

# An event is one short request, which a dropped connection cannot leave incomplete. Tasks run on AppContext.executor.
EVENT_OPTIONS: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}


class Page(Layout):
    def __init__(self, context: AppContext) -> None:
        self.context, self.sessions = context, SessionStore(context)
        with gr.Blocks(title="VideoControlNet", analytics_enabled=False) as self.blocks:
            is_demo = context.model_settings["template"] == "demo" and "model" not in context.model_settings
            super().__init__(DEMO_PROMPTS_MESSAGE if is_demo else "", get_unsupported_options(context.pipe))
            components = [*build_view(self, Session(context)), *self.fields.values()]
            self._keys = {component: str(index) for index, component in enumerate(components)}  # JSON object keys
            self._bind_events()

    def compute_revision(self, session: Session) -> str:
        return compute_fingerprint(self._compute_versions(session, build_view(self, session)))

    def _bind_events(self) -> None:
        self.poller.stale(self._refresh_view, self.poller, [self.poller, *self._keys], **EVENT_OPTIONS)
        for name in self.fields:
            self._bind_field(name)
        bind = self._bind_action
        for event in (self.preview_button.click, self.fields["prompt"].submit):
            bind(event, lambda session, form: session.start_task(form, preview=True))
        bind(self.reseed_button.click, lambda session, form: session.start_task(form, True, seed=generate_seed()))
        bind(self.render_button.click, lambda session, form: session.start_task(form, preview=False))
        bind(self.sample_button.click, lambda session, _: session.load_sample())
        bind(self.cancel_button.click, lambda session, _: session.cancel_task())
        bind(self.remove_keyframes_button.click, lambda session, _: session.remove_keyframes())
        bind(self.delete_button.click, lambda session, _: session.delete_data())

    def _bind_action(self, event: Any, action: Callable[[Session, Form], None]) -> None:
        def handle_event(values: dict[Any, Any], request: gr.Request) -> None:
            form = {name: _to_form_value(name, values[field]) for name, field in self.fields.items()}
            with suppress(BusyError):  # the click arrived before the button was disabled
                action(request.state.session, form)

        event(handle_event, set(self.fields.values()), **EVENT_OPTIONS)

    def _bind_field(self, name: str) -> None:
        """Store the field in the session on every change, so that a page reload restores it."""
        field = self.fields[name]

        def store_value(value: Any, client_state: dict[str, Any], request: gr.Request) -> None:
            session = request.state.session
            if client_state["versions"].get(self._keys[field]) == session.field_versions[name]:  # ignore stale clients
                session.form[name] = _to_form_value(name, value)

        event = field.input if name == "mask" else field.change  # a Textbox does not fire `input` on paste
        event(store_value, [field, self.poller], trigger_mode="always_last", **EVENT_OPTIONS)

    def _compute_versions(self, session: Session, view: View) -> dict[str, str]:
        """Return a token per component that changes whenever the component must be sent to the client."""
        versions = {self._keys[component]: compute_fingerprint(properties) for component, properties in view.items()}
        return versions | {self._keys[field]: session.field_versions[name] for name, field in self.fields.items()}

    def _refresh_view(self, client_state: dict[str, Any], request: gr.Request) -> dict[Any, Any]:
        """Update only stale components, so that videos do not restart and text being typed is not overwritten."""
        session = request.state.session
        view = build_view(self, session)
        versions = self._compute_versions(session, view)
        view |= {field: build_field_properties(session, name) for name, field in self.fields.items()}
        return {
            component: gr.update(**view[component])
            for component, key in self._keys.items()
            if client_state["versions"].get(key) != versions[key]
        } | {self.poller: gr.update(value={"revision": compute_fingerprint(versions), "versions": versions})}


def _to_form_value(name: str, value: Any) -> Any:
    return value["strokes"] if name == "mask" else value
