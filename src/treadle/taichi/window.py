"""A window on the display, made with Tk. It shows pictures and turns the user's input into Taichi's events."""

from __future__ import annotations

import enum
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

_BUTTONS = {1: "LMB", 2: "MMB", 3: "RMB"}
_WHEEL_BUTTONS = {4: 120, 5: -120}
"""X11 reports each notch of the wheel as a button."""


class EventType(enum.Enum):
    Move = 0
    Press = 1
    Release = 2


@dataclass
class Event:
    type: EventType
    key: str
    pos: tuple[float, float] = (0.0, 0.0)
    delta: tuple[int, int] = (0, 0)
    modifier: list[str] = field(default_factory=list)


def open_window(title: str, res: tuple[int, int], fullscreen: bool, send: Callable[[Event], None]) -> Window | None:
    """Return None where there is no display, or no Tk."""
    try:
        import tkinter
    except ImportError:
        return None
    try:
        root = tkinter.Tk()
    except tkinter.TclError:
        return None
    root.title(title)
    root.attributes("-fullscreen", True) if fullscreen else root.resizable(False, False)
    return Window(tkinter, root, res, send)


class Window:
    def __init__(self, tk: Any, root: Any, res: tuple[int, int], send: Callable[[Event], None]) -> None:
        self.tk, self.root, self.res, self.send = tk, root, res, send
        self.photo = tk.PhotoImage(master=root, width=res[0], height=res[1])
        self.view = tk.Label(root, image=self.photo, borderwidth=0, padx=0, pady=0)
        self.view.pack(side="left", expand=True)
        self.panel = tk.Frame(root)
        self.panel.pack(side="right", anchor="n")
        root.protocol("WM_DELETE_WINDOW", lambda: send(Event(EventType.Press, "WMClose")))
        for kind in (EventType.Press, EventType.Release):
            root.bind(f"<Key{kind.name}>", partial(self._on_key, kind))
            self.view.bind(f"<Button{kind.name}>", partial(self._on_button, kind))
        self.view.bind("<Motion>", lambda native: self._report(EventType.Move, "Motion", native))
        self.view.bind("<MouseWheel>", lambda native: self._report(EventType.Move, "Wheel", native, native.delta))

    def show(self, picture: Any) -> None:
        encoded = io.BytesIO()
        picture.save(encoded, "PPM")
        self.photo.configure(data=encoded.getvalue(), format="PPM")
        self.root.update()

    def close(self) -> None:
        self.root.destroy()

    def add_button(self, text: str, event: str) -> None:
        self.tk.Button(self.panel, text=text, command=lambda: self.send(Event(EventType.Press, event))).pack(fill="x")

    def add_label(self, text: str) -> Callable[[float], None]:
        """Return the function that shows a new value."""
        label = self.tk.Label(self.panel, text=text)
        label.pack(fill="x")
        return lambda value: label.configure(text=f"{text}: {value:g}")

    def add_slider(self, text: str, low: float, high: float, step: float, moved: Callable[[float], None]) -> Any:
        """Return the function that shows a new value."""
        slider = self.tk.Scale(self.panel, label=text, from_=low, to=high, resolution=step, orient="horizontal")
        slider.configure(command=lambda value: moved(float(value)))
        slider.pack(fill="x")
        return slider.set

    def _on_key(self, kind: EventType, native: Any) -> None:
        name = native.keysym.removesuffix("_L").removesuffix("_R")
        is_character = len(native.char) == 1 and native.char.isprintable()
        self._report(kind, name.lower() if len(name) == 1 else native.char if is_character else name, native)

    def _on_button(self, kind: EventType, native: Any) -> None:
        if native.num in _BUTTONS:
            self._report(kind, _BUTTONS[native.num], native)
        elif native.num in _WHEEL_BUTTONS and kind is EventType.Press:
            self._report(EventType.Move, "Wheel", native, _WHEEL_BUTTONS[native.num])

    def _report(self, kind: EventType, key: str, native: Any, turned: int = 0) -> None:
        x, y = native.x_root - self.view.winfo_rootx(), native.y_root - self.view.winfo_rooty()
        self.send(Event(kind, key, (x / self.res[0], 1 - y / self.res[1]), (0, turned)))
