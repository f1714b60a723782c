"""Login sessions and failed-attempt counts. Both are in memory, so a restart ends all sessions."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from ophtha_daemon.core.backoff import compute_backoff_seconds
from ophtha_daemon.ldap.users import DirectoryUser

Clock = Callable[[], float]

_MAX_SESSION_SECONDS = 12 * 3600
_CACHE_SIZE = 100_000

_UNDELAYED_ATTEMPTS = {"name": 5, "address": 20}
_INITIAL_DELAY_SECONDS, _MAX_DELAY_FACTOR = 15, 60
_HISTORY_SECONDS = 3600


@dataclass
class DirectoryLogin:
    """The state of a directory user's periodic recheck."""

    typed_name: str
    user: DirectoryUser
    verified_at: float
    attempted_at: float
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class LoginSession:
    name: str
    password_hash: str
    started_at: float
    directory_login: DirectoryLogin | None
    token: str = field(default_factory=secrets.token_urlsafe)
    data: dict[Hashable, Any] = field(default_factory=dict)


class SessionStore:
    def __init__(self, idle_seconds: float, clock: Clock) -> None:
        self._sessions = TTLCache[str, LoginSession](_CACHE_SIZE, idle_seconds, clock)
        self.clock, self._lock = clock, threading.Lock()
        self.has_started_session = False

    def start_session(
        self, name: str, password_hash: str, directory_login: DirectoryLogin | None
    ) -> LoginSession:
        session = LoginSession(name, password_hash, self.clock(), directory_login)
        self.has_started_session = True
        with self._lock:
            self._sessions[session.token] = session
        return session

    def resume_session(self, token: str, *, is_idle: bool) -> LoginSession | None:
        """A request with `is_idle`, sent without user input, does not extend the idle timeout."""
        with self._lock:
            session = self._sessions.get(token)
            if not session or self.clock() - session.started_at > _MAX_SESSION_SECONDS:
                return None
            if not is_idle:
                self._sessions[token] = session
            return session

    def close_session(self, token: str) -> LoginSession | None:
        with self._lock:
            return self._sessions.pop(token, None)


class LoginThrottle:
    """Exponential back-off for failed sign-ins, counted by account and by client address."""

    def __init__(self, clock: Clock) -> None:
        self._attempts = TTLCache[tuple[str, str], tuple[int, float]](_CACHE_SIZE, _HISTORY_SECONDS, clock)
        self._clock, self._lock = clock, threading.RLock()

    def get_delay(self, name: str, address: str) -> float:
        with self._lock:
            return max(0, self._compute_delay(("name", name)), self._compute_delay(("address", address)))

    def register_attempt(self, name: str, address: str) -> float:
        """Return the remaining delay in seconds. At 0 the attempt counts now, which limits parallel ones."""
        with self._lock:
            if not (delay := self.get_delay(name, address)):
                for key in (("name", name), ("address", address)):
                    self._attempts[key] = self._attempts.get(key, (0, 0))[0] + 1, self._clock()
            return delay

    def record_success(self, name: str, address: str) -> None:
        with self._lock:
            self._attempts.pop(("name", name), None)
            # Subtract only this attempt, so that a valid account cannot reset its address's count.
            count, _ = self._attempts.get(("address", address), (1, 0))
            self._attempts["address", address] = count - 1, float("-inf")

    def _compute_delay(self, key: tuple[str, str]) -> float:
        count, last_attempt_at = self._attempts.get(key, (0, 0))
        if (excess := count - _UNDELAYED_ATTEMPTS[key[0]]) < 0:
            return 0
        delay = _INITIAL_DELAY_SECONDS * compute_backoff_seconds(excess + 1, _MAX_DELAY_FACTOR)
        return last_attempt_at + delay - self._clock()
