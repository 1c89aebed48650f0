"""`GUI`: a canvas that is shown frame by frame, in a window if there is a display."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from treadle.taichi.canvas import Canvas
from treadle.taichi.images import hex_to_rgb, rgb_to_hex, save
from treadle.taichi.window import Event, EventType, open_window

__all__ = ["GUI", "hex_to_rgb", "rgb_to_hex"]

FRAMES_VARIABLE = "TREADLE_GUI_FRAMES"
FRAMES_WITHOUT_A_DISPLAY = 100
_MAX_WAITING_EVENTS = 4096


class WidgetValue:
    """The number that a slider or a label shows."""

    def __init__(self, value: float) -> None:
        self._value = value
        self._show: Callable[[float], None] | None = None

    @property
    def value(self) -> float:
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value = value
        if self._show:
            self._show(value)


class GUI(Canvas):
    """Draw on it, and call `show` to end each frame.

    Where there is no display it closes after 100 frames: `running` becomes false, and the events `ESCAPE` and `EXIT`
    arrive. The environment variable `TREADLE_GUI_FRAMES` sets that number, with 0 for no limit. If it is set, a program
    that takes no notice and shows a further frame ends there.
    """

    MOTION, PRESS, RELEASE = EventType.Move, EventType.Press, EventType.Release
    SHIFT, CTRL, ALT, CAPSLOCK = "Shift", "Control", "Alt", "Caps_Lock"
    ESCAPE, RETURN, TAB, BACKSPACE, SPACE = "Escape", "Return", "Tab", "BackSpace", " "
    UP, DOWN, LEFT, RIGHT = "Up", "Down", "Left", "Right"
    LMB, MMB, RMB, WHEEL, MOVE, EXIT = "LMB", "MMB", "RMB", "Wheel", "Motion", "WMClose"

    def __init__(
        self,
        name: str = "Taichi",
        res: Any = 512,
        background_color: int = 0,
        show_gui: bool = True,
        fullscreen: bool = False,
        fast_gui: bool = False,
    ) -> None:
        super().__init__(res, background_color)
        self.name = name
        self.frame = 0
        self.running = True
        self.fps_limit: float | None = 60
        self.event: Event | None = None
        """The event that `get_event` found last."""
        self._waiting: deque[Event] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._pressed: set[str] = set()
        self._cursor = (0.0, 0.0)
        self._shown_at = 0.0
        self._closed_at: int | None = None
        limit = _frames_asked_for()
        self._window = open_window(name, self.res, fullscreen, self._receive) if show_gui else None
        self._insists = bool(limit or self._window)
        if limit is None and show_gui and self._window is None:
            limit = FRAMES_WITHOUT_A_DISPLAY
            _notify(f"there is no display, so {name!r} closes after {limit} frames ({FRAMES_VARIABLE} sets the number)")
        self._frame_limit = limit

    def show(self, file: str | os.PathLike[str] | None = None) -> None:
        """End the frame: show it, save it to `file` if one is given, and begin the next with the background."""
        # A loop that polls for events before it draws may show one more frame.
        if self._insists and self._closed_at is not None and self.frame > self._closed_at:
            _notify(f"{self.name!r} closed after {self._closed_at} frames, so the program ends")
            raise SystemExit(0)
        picture = self.picture() if file is not None or self._window else None
        if file is not None:
            save(picture, file)
        self.frame += 1
        if self._window:
            if self.fps_limit:
                time.sleep(max(0.0, self._shown_at + 1 / self.fps_limit - time.monotonic()))
            self._shown_at = time.monotonic()
            self._window.show(picture)
        if self.frame == self._frame_limit:
            self._receive(Event(self.PRESS, self.EXIT))
        self.clear()

    def close(self) -> None:
        self.running = False
        if self._window:
            self._window.close()
            self._window = None

    def __enter__(self) -> GUI:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Events

    def get_event(self, *e_filter: Any) -> bool:
        """Drop events until one matches, and leave that in `event`. A filter is a type, a key, or a pair of them."""
        self.event = next(self.get_events(*e_filter), None)
        return self.event is not None

    def get_events(self, *e_filter: Any) -> Iterator[Event]:
        """Take all waiting events, and yield those that match a filter."""
        while self._waiting:
            event = self._waiting.popleft()
            if not e_filter or any(name in e_filter for name in (event.type, event.key, (event.type, event.key))):
                yield event

    def has_key_event(self) -> bool:
        return bool(self._waiting)

    def get_key_event(self) -> Event | None:
        return next(self.get_events(), None)

    def is_pressed(self, *keys: str) -> bool:
        return not self._pressed.isdisjoint(keys)

    def get_cursor_pos(self) -> tuple[float, float]:
        return self._cursor

    def _receive(self, event: Event) -> None:
        if event.key == self.EXIT:
            # Many programs watch for Escape alone.
            self._waiting.append(Event(self.PRESS, self.ESCAPE))
            self.running = False
            self._closed_at = self.frame
        elif event.type is self.PRESS:
            self._pressed.add(event.key)
        elif event.type is self.RELEASE:
            self._pressed.discard(event.key)
        if event.key in (self.MOVE, self.LMB, self.MMB, self.RMB):
            self._cursor = event.pos
        event.modifier = [key for key in (self.SHIFT, self.ALT, self.CTRL) if key in self._pressed]
        self._waiting.append(event)

    # Widgets

    def slider(self, text: str, minimum: float, maximum: float, step: float = 1) -> WidgetValue:
        widget = WidgetValue(minimum)
        if self._window:
            widget._show = self._window.add_slider(text, minimum, maximum, step, lambda x: setattr(widget, "_value", x))
        return widget

    def label(self, text: str) -> WidgetValue:
        widget = WidgetValue(0.0)
        if self._window:
            widget._show = self._window.add_label(text)
        return widget

    def button(self, text: str, event_name: str | None = None) -> str:
        """Add a button, and return the key of the event that it sends."""
        event_name = event_name or f"WidgetButton_{text}"
        if self._window:
            self._window.add_button(text, event_name)
        return event_name


def _frames_asked_for() -> int | None:
    text = os.environ.get(FRAMES_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{FRAMES_VARIABLE} must be a number of frames, or 0 for no limit, but is {text!r}")
    return int(text) if text else None


def _notify(fact: str) -> None:
    print(f"treadle: {fact}", file=sys.stderr)
