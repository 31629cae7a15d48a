"""Mocks of the services that deliver button clicks, and of a dead man's switch."""

import asyncio
import itertools
import json
import re
import threading
import time

from aiohttp import web

from support import services
from support.services import SECRET, MockServer, Request

APP_TOKEN = "xapp-1-0123456789abcdef"


def _replace_json(request, post):
    body = json.dumps(post).encode()
    return Request(request.method, request.target, request.headers, body, request.origin)


class AsyncMock:
    """An aiohttp server on loopback, with its own thread, that passes each GET to `handle_get`."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.run_coroutine(self._start_server())
        return self

    def __exit__(self, *_):
        self.run_coroutine(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start_server(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self.handle_get)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.address = f"127.0.0.1:{self._runner.addresses[0][1]}"


class SwitchMock(AsyncMock):
    def __init__(self):
        self.pings, self.status = [], 200

    async def handle_get(self, request):
        self.pings.append(request.raw_path)
        return web.Response(status=self.status)


class SlackMock(AsyncMock):
    """The Web API, and Socket Mode, whose URLs are valid for one connection."""

    def __init__(self):
        self.api = MockServer(self._handle_post)
        self.buttons, self.posts, self.outcomes, self.acknowledged = {}, [], [], []
        self.connections, self._tickets, self._ids = [], set(), itertools.count()

    def __exit__(self, *_):
        self.api.__exit__()
        super().__exit__()

    def send_click(self, token, user="ana"):
        """Send a click, and return its envelope's id."""
        payload = {
            "type": "block_actions",
            "user": {"id": "U1", "username": user},
            "response_url": f"{self.api.url}/response",
            "actions": [{"action_id": "isolarm_acknowledge", "value": token}],
        }
        envelope_id = f"envelope-{next(self._ids)}"
        self.send_frame({"type": "interactive", "envelope_id": envelope_id, "payload": payload})
        return envelope_id

    def send_frame(self, frame):
        self.run_coroutine(self.connections[-1][0].send_json(frame))

    def drop_connection(self):
        self._loop.call_soon_threadsafe(self.connections[-1][1].abort)

    async def handle_get(self, request):
        self._tickets.remove(request.query["ticket"])
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello"})
        self.connections.append((socket, request.transport))
        async for frame in socket:
            if frame.type == web.WSMsgType.TEXT:
                self.acknowledged.append(frame.json()["envelope_id"])
        return socket

    def _handle_post(self, request):
        if request.path == "/apps.connections.open":
            assert request.headers["Authorization"] == f"Bearer {APP_TOKEN}"
            self._tickets.add(ticket := str(next(self._ids)))
            return 200, {"ok": True, "url": f"ws://{self.address}/link?ticket={ticket}"}
        if request.path == "/response":
            assert "Authorization" not in request.headers
            assert request.json["response_type"] == "ephemeral"
            assert request.json["replace_original"] is False
            assert not re.search("[<>]", request.json["text"])
            self.outcomes.append(request.json["text"])
            return 200, "ok"
        if request.path.startswith("/chat."):
            post = request.json
            buttons = (
                post["blocks"].pop()["elements"] if post["blocks"][-1]["type"] == "actions" else []
            )
            assert len({button["action_id"] for button in buttons}) == len(buttons) <= 25
            for button in buttons:
                assert (button["type"], button["text"]["type"]) == ("button", "plain_text")
                assert len(button["text"]["text"]) <= 75
                assert 0 < len(button["value"]) <= 2000
            self.buttons = {button["text"]["text"]: button["value"] for button in buttons}
            self.posts.append(json.dumps(post))
            request = _replace_json(request, post)
        return services.handle_slack_api(request)


class TelegramMock(MockServer):
    """Delivers each update until an offset confirms it, and allows one poller."""

    def __init__(self):
        self.buttons_by_chat, self.answers, self.updates = {}, {}, []
        self.drop_next_answer = False
        self._ids, self._poll_lock = itertools.count(1000), threading.Lock()
        super().__init__(self._handle_post)

    def send_click(self, token, chat_id=-100, user_id=7):
        """Queue a click, and return its query's id."""
        update_id = next(self._ids)
        query = {
            "id": str(update_id),
            "from": {"id": user_id, "first_name": "Bo"},
            "data": token,
            "message": {"message_id": 55, "date": 0, "chat": {"id": chat_id}},
        }
        self.updates.append({"update_id": update_id, "callback_query": query})
        return query["id"]

    def _handle_post(self, request):
        method = request.path.removeprefix(f"/bot1:{SECRET}/")
        if method == "getUpdates":
            return self._poll_updates(request.json)
        if method == "answerCallbackQuery":
            assert len(request.json["text"]) <= 200
            if self.drop_next_answer:
                self.drop_next_answer = False
                return None
            self.answers[request.json["callback_query_id"]] = request.json["text"]
            return 200, {"ok": True, "result": True}
        if method == "sendPhoto":
            form = request.form
            chat_id, markup = form["chat_id"].decode(), json.loads(form.get("reply_markup", "{}"))
        else:
            chat_id, markup = request.json["chat_id"], request.json.get("reply_markup", {})
        keys = [key for row in markup.get("inline_keyboard", []) for key in row]
        assert all(0 < len(key["callback_data"].encode()) <= 64 for key in keys)
        self.buttons_by_chat[int(chat_id)] = {key["text"]: key["callback_data"] for key in keys}
        return services.handle_telegram(request)

    def _poll_updates(self, poll):
        assert poll["allowed_updates"] == ["callback_query"]
        assert poll["timeout"] > 0
        assert self._poll_lock.acquire(blocking=False), "a second poller"
        try:
            while self.updates and self.updates[0]["update_id"] < poll.get("offset", 0):
                self.updates.pop(0)
            time.sleep(0.1)
            return 200, {"ok": True, "result": self.updates[: poll["limit"]]}
        finally:
            self._poll_lock.release()


class MattermostMock(MockServer):
    def __init__(self):
        self.integrations = {}
        super().__init__(self._handle_post)

    def _handle_post(self, request):
        actions = [item for part in request.json.get("attachments", []) for item in part["actions"]]
        assert all(action["id"].isalnum() for action in actions)
        self.integrations = {action["name"]: action["integration"] for action in actions}
        return services.handle_mattermost(request)
