//! Takes over the terminal, and restores it however the program ends.

mod paint;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use crossterm::event::{Event, KeyCode, KeyEventKind, MouseEvent};
use crossterm::terminal::{disable_raw_mode, enable_raw_mode};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, kill_current_process_group};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

use super::canvas::{Canvas, HitMap};
use super::keymap;
use super::keymap::Action;
use super::theme::{ScreenOptions, Theme};
use crate::sys;

/// The alternate screen, no cursor, no wrapping, and mouse buttons without their motion.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?1000h\x1b[?1006h";
const LEAVE: &str = "\x1b[0m\x1b[?1006l\x1b[?1000l\x1b[?7h\x1b[?25h\x1b[?1049l";
/// The size to assume for a terminal that reports none, such as a serial line.
const USUAL_SIZE: (u16, u16) = (80, 24);
const MAX_SIDE: u16 = 1000;
const QUEUED_INPUTS: usize = 256;

/// Whether the terminal is in raw mode on the alternate screen. A panic on any thread restores it.
static IS_RAW: AtomicBool = AtomicBool::new(false);

pub enum Input {
    Key(KeyCode),
    Mouse(MouseEvent),
    /// Something else has changed: the recording, a job or the terminal's size.
    Wake,
    /// Others may have written to the terminal.
    Repaint,
    Quit,
    /// The terminal is gone, and the user had no chance to save.
    Hangup,
}

pub struct Screen {
    theme: Theme,
    /// What the terminal shows.
    shown: Buffer,
    inputs: Receiver<Input>,
    sender: SyncSender<Input>,
}

fn send(text: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text).and_then(|()| out.flush())
}

/// Leaves the alternate screen and raw mode. It tries the second even if the first fails.
fn leave() -> io::Result<()> {
    let left_screen = send(LEAVE.as_bytes());
    disable_raw_mode().and(left_screen)
}

fn restore_terminal() {
    // Hold the lock throughout, so that no frame can be drawn afterwards.
    let _out = io::stdout().lock();
    if IS_RAW.swap(false, Ordering::SeqCst)
        && let Err(error) = leave()
    {
        log::warn!("cannot restore the terminal: {error}");
    }
}

impl Screen {
    pub fn open(options: &ScreenOptions) -> Result<Self> {
        const INSTEAD: &str = "use stalltop record and stalltop report, or ssh -t";
        if !io::stdout().is_terminal() {
            bail!("the screen needs a terminal; {INSTEAD}");
        }
        if std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            bail!("the screen cannot be drawn with TERM=dumb; set TERM, or {INSTEAD}");
        }
        // Piped input belongs to a launched command, which has it by now. `await_hangup` needs the keys to come
        // from standard input.
        if !io::stdin().is_terminal()
            && let Ok(terminal) = File::options().read(true).write(true).open("/dev/tty")
        {
            rustix::stdio::dup2_stdin(terminal)?;
        }
        let (sender, inputs) = sync_channel(QUEUED_INPUTS);
        let signals = Signals::new(
            sys::signals::not_ignored([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP]).chain([SIGCONT]),
        )?;
        enable_raw_mode()
            .inspect_err(|error| log::warn!("cannot put the terminal in raw mode: {error}"))
            .ok()
            .with_context(|| format!("the screen needs a keyboard; {INSTEAD}"))?;
        IS_RAW.store(true, Ordering::SeqCst);
        let theme = Theme::detect(options, |name| std::env::var(name).ok());
        log::info!("drawing with {theme:?}");
        let screen = Self { theme, shown: Buffer::default(), inputs, sender };

        let report = std::panic::take_hook();
        let wake = screen.waker();
        std::panic::set_hook(Box::new(move |panic| {
            restore_terminal();
            report(panic);
            wake();
        }));
        screen.listen("keys", read_keys)?;
        screen.listen("hangup", await_hangup)?;
        screen.listen("signals", |inputs| forward_signals(signals, inputs))?;
        send(ENTER.as_bytes())?;
        Ok(screen)
    }

    fn listen(
        &self,
        name: &str,
        listener: impl FnOnce(&SyncSender<Input>) -> Input + Send + 'static,
    ) -> io::Result<()> {
        let sender = self.sender.clone();
        let run = move || _ = sender.send(listener(&sender));
        thread::Builder::new().name(name.into()).spawn(run).map(drop)
    }

    /// Returns a function that makes [`Self::next`] return. It never blocks, because a full queue wakes the screen
    /// as well.
    pub fn waker(&self) -> impl Fn() + Send + Sync + use<> {
        let sender = self.sender.clone();
        move || _ = sender.try_send(Input::Wake)
    }

    pub fn next(&self, timeout: Duration) -> Input {
        self.inputs.recv_timeout(timeout).unwrap_or(Input::Wake)
    }

    /// Lets a later call of [`Self::next`] return `input` again.
    pub fn put_back(&self, input: Input) {
        let _ = self.sender.try_send(input);
    }

    /// Asks the terminal to put `text` on the clipboard of the machine that it runs on (OSC 52). The terminal gives
    /// no answer.
    pub fn copy(&self, text: &str) {
        if let Err(error) = send(format!("\x1b]52;c;{}\x07", BASE64_STANDARD.encode(text)).as_bytes()) {
            log::warn!("cannot send text to the terminal's clipboard: {error}");
        }
    }

    /// Makes the next frame repaint the whole screen.
    pub fn forget(&mut self) {
        self.shown = Buffer::default();
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Canvas)) -> Result<HitMap> {
        let size = rustix::termios::tcgetwinsize(io::stdout()).map(|size| (size.ws_col, size.ws_row));
        let (width, height) = size.ok().filter(|size| size.0 > 0 && size.1 > 0).unwrap_or(USUAL_SIZE);
        let mut canvas = Canvas::new(Rect::new(0, 0, width.min(MAX_SIDE), height.min(MAX_SIDE)), self.theme);
        draw(&mut canvas);
        let (buffer, hit_map) = canvas.finish();
        let _out = io::stdout().lock();
        if !IS_RAW.load(Ordering::SeqCst) {
            bail!("stopped on an internal error; please report the message above");
        }
        // A terminal that is gone is noticed by `await_hangup`.
        let _ = send(paint::changes(&self.shown, &buffer).as_bytes());
        self.shown = buffer;
        Ok(hit_map)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}

fn read_keys(inputs: &SyncSender<Input>) -> Input {
    while let Ok(event) = crossterm::event::read() {
        let input = match event {
            // Raw mode turns off the terminal's own handling of Ctrl-Z, so send the signal here.
            Event::Key(key) if keymap::action(keymap::code(key)) == Some(Action::Suspend) => {
                if let Err(error) = kill_current_process_group(Signal::TSTP) {
                    log::warn!("cannot suspend stalltop: {error}");
                }
                continue;
            }
            Event::Key(key) if key.kind != KeyEventKind::Release => Input::Key(keymap::code(key)),
            Event::Mouse(mouse) => Input::Mouse(mouse),
            _ => Input::Wake,
        };
        if inputs.send(input).is_err() {
            break;
        }
    }
    Input::Hangup
}

/// Polls the terminal for a hangup. SIGHUP goes only to the terminal's own session, so it cannot be relied on.
fn await_hangup(_: &SyncSender<Input>) -> Input {
    let out = io::stdout();
    while poll(&mut [PollFd::new(&out, PollFlags::empty())], None).is_err() {}
    // crossterm would go on reading the dead terminal at full speed while a command is ended.
    // A pipe that stays open and empty puts it to sleep.
    if let Ok((reader, writer)) = io::pipe() {
        let _ = rustix::stdio::dup2_stdin(reader);
        std::mem::forget(writer);
    }
    Input::Hangup
}

/// Restores the terminal for the shell while stalltop is stopped. After any stop, it is set up again.
fn release_while_stopped(while_stopped: fn()) {
    let _out = io::stdout().lock();
    if IS_RAW.load(Ordering::SeqCst) {
        if let Err(error) = leave() {
            log::warn!("cannot restore the terminal before a stop: {error}");
        }
        while_stopped();
        if let Err(error) = enable_raw_mode().and(send(ENTER.as_bytes())) {
            log::warn!("cannot take over the terminal after a stop: {error}");
        }
    }
}

fn forward_signals(mut signals: Signals, inputs: &SyncSender<Input>) -> Input {
    for signal in signals.forever() {
        match signal {
            SIGTSTP => release_while_stopped(sys::suspend::now),
            SIGCONT => release_while_stopped(|| ()),
            SIGHUP => return Input::Hangup,
            _ => break,
        }
        let _ = inputs.send(Input::Repaint);
    }
    Input::Quit
}
